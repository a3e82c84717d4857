from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vktrain.data.layout import Layout
from vktrain.data.sampler import Sampler, permute
from vktrain.data.shards import Shard


def counting_shard(tokens):
    return Shard(np.arange(tokens), np.array([tokens]), "")


@given(st.integers(1, 300), st.text(max_size=4))
def test_the_order_is_a_permutation(count, key):
    assert sorted(permute(index, count, key) for index in range(count)) == list(range(count))


def test_each_epoch_has_every_target_once_in_a_new_order():
    sampler = Sampler(counting_shard(401), seed=0, seq_len=4, batch_size=8)
    first, second = np.concatenate([sampler.batch(step).windows_BW for step in range(1, 26)]).reshape(2, 100, 5)
    assert sorted(first[:, 1:].flat) == sorted(second[:, 1:].flat) == list(range(1, 401))
    assert abs(np.corrcoef([first[:, 0], second[:, 0], np.arange(100)]) - np.eye(3)).max() < 0.35


def test_a_batch_depends_on_seed_and_step_alone():
    def hashes(seed, steps):
        sampler = Sampler(counting_shard(10_000), seed, 4, 8)
        return {step: sampler.batch(step).hash for step in steps}

    assert hashes(0, [10**6, 3, 1]) == hashes(0, [1, 3, 10**6])
    assert len({*hashes(0, [1, 2]).values(), *hashes(1, [1, 2]).values()}) == 4


@given(st.integers(1, 20), st.none() | st.integers(1, 25), st.integers(1, 7))
def test_any_layout_weighs_each_window_once(batch_size, micro_batch_size, ranks):
    batch = Sampler(counting_shard(1000), 0, 4, batch_size).batch(1)
    shares = [Layout.of(batch_size, micro_batch_size, ranks).micro_batches(batch, rank) for rank in range(ranks)]
    weights = Counter()
    for micro in (micro for share in shares for micro in share):
        assert len(micro.ids_BT) <= (micro_batch_size or batch_size)
        assert (micro.targets_BT == micro.ids_BT + 1).all()
        for ids, row in zip(micro.ids_BT, micro.weights_BT, strict=True):
            weights[int(ids[0])] += float(row.sum())
    assert len({(len(share), micro.ids_BT.shape) for share in shares for micro in share}) == 1
    assert weights == pytest.approx(dict.fromkeys(batch.windows_BW[:, 0].tolist(), 1 / batch_size))

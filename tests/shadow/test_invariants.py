"""The checks of every step. The other checks are at steps 1, 2 and the last, and see none of these faults."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness import TEXT, launch_each, train
from vktrain.distributed.shard import FlatShard
from vktrain.numerics import invariants
from vktrain_cpu import CpuOps

WATCHED = ["shadow=step", "steps=8", "precision=bf16"]


def strike(gradient, error="garbage", call=1, step=4):
    return f"backend=struck:gradient={gradient}:error={error}:step={step}:call={call}"


@pytest.mark.parametrize(
    "shape", ["model.kv_heads=4", "model.kv_heads=1 model.head_size=8", "model.qk_norm=true model.tied=false"]
)
def test_a_correct_gradient_obeys_every_identity(tmp_path, shape):
    """In FP32, to a part in a million, with micro-batches and padding."""
    depths = train(tmp_path, "shadow=step", "steps=3", "micro_batch_size=3", *shape.split()).shadow.depths
    assert depths.invariants == 3
    assert 0 < depths.highest_invariant_score < 0.01


@given(st.integers(1, 6), st.integers(1, 6), st.lists(st.integers(0, 36), max_size=3), st.integers(1, 20))
def test_shards_add_up_to_the_sums_of_the_whole(height, width, cuts, at_once):
    weight, gradient = torch.randn(2, height, width, generator=torch.Generator().manual_seed(0))
    sums = {0: torch.zeros(2, height), 1: torch.zeros(2, width)}
    ends = sorted([0, *(min(cut, weight.numel()) for cut in cuts), weight.numel()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(invariants, "elements_at_once", lambda device: at_once)
        for start, end in itertools.pairwise(ends):
            shard = FlatShard(weight.flatten()[start:end], start, (height, width))
            invariants._sum_products(shard, gradient.flatten()[start:end], sums)
    powers = torch.stack([weight * gradient, (weight * gradient) ** 2])
    torch.testing.assert_close(sums, {0: powers.sum(2), 1: powers.sum(1)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gradient", "error", "call", "where", "tied"),
    [
        ("linear.x", "garbage", 1, "layers.0", True),
        ("linear.weight", "zeros", 8, "layers.1", True),
        ("linear.x", "garbage", 9, "head", True),
        ("attention.v", "element", 2, "layers.1", True),
        ("linear.weight", "huge", 1, "layers.0", True),
        ("linear.weight", "nan", 1, "model", True),
        ("attention.k", "element", 1, "layers.0", True),
        ("rms_norm.weight", "zeros", 2, "layers.0", True),
        ("embedding.weight", "zeros", 1, "embedding", False),
    ],
)
def test_a_gross_error_in_one_step_is_transient_corruption(tmp_path, gradient, error, call, where, tied):
    (found,) = train(tmp_path, *WATCHED, strike(gradient, error, call), f"model.tied={tied}").shadow.findings
    assert (found.check, found.step, found.where, found.last_right_step) == ("invariants", 4, where, 3)
    assert "transient corruption" in found.message


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, 8])
def test_the_end_of_a_run_hides_no_error(tmp_path, step):
    first = train(tmp_path, *WATCHED, strike("linear.weight", step=step)).shadow.findings[0]
    assert (first.step, first.where) == (step, "layers.0")


@pytest.mark.slow
def test_a_resume_loses_no_error_that_waits_for_its_replay(tmp_path, monkeypatch):
    def crash(*_):
        if (tmp_path / "checkpoints/step-00000004").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr("vktrain.shadow.native.observer.ShadowObserver.on_end", crash)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, *WATCHED, strike("linear.x"), "checkpoint.every=4", "steps=7")
    monkeypatch.undo()
    (tmp_path / "alarms.json").unlink()
    first = train(tmp_path, *WATCHED, strike("linear.x", step=99), "checkpoint.every=4", "steps=7").shadow.findings[0]
    assert (first.check, first.step) == ("invariants", 4)


@pytest.mark.slow
def test_they_hold_across_ranks_and_see_a_small_share_lost_from_one_matrix(tmp_path):
    engines = ("ddp", "fsdp", "zero2")
    cases = {
        name: [*WATCHED, f"engine={name}", "micro_batch_size=2", strike("linear.x", call=6, step=6)] for name in engines
    }
    cases["lost"] = [*WATCHED, "engine=fsdp", "backend=lost_share"]
    for summary in launch_each(tmp_path, cases, ranks=2).values():
        assert [(f["check"], f["where"]) for f in summary["shadow"]["findings"]] == [("invariants", "layers.1")]


@pytest.mark.slow
def test_activation_checkpointing_shows_one_wrong_bit_in_a_forward_pass(tmp_path, monkeypatch):
    rope, steps, calls = CpuOps.rope, [], itertools.count()

    def flipping(self, *arguments):
        result = rope(self, *arguments)
        if len(steps) == 3 and next(calls) == 2:
            result.data.view(torch.int16)[0, 0, -1, 0] ^= 1 << 7
        return result

    monkeypatch.setattr(CpuOps, "rope", flipping)
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        (found,) = train(tmp_path, *WATCHED, "activation_checkpointing=true").shadow.findings
    assert (found.step, found.where) == (4, "layers.1")
    assert "second forward pass" in found.message


@pytest.mark.slow
def test_kernels_that_do_not_repeat_their_bits_are_no_finding(tmp_path, monkeypatch):
    rope, noise = CpuOps.rope, torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        CpuOps,
        "rope",
        lambda self, x, *tables: rope(self, x, *tables) * (1 + 1e-7 * torch.randn(x.shape, generator=noise)),
    )
    shadow = train(tmp_path, *WATCHED, "precision=fp32", "activation_checkpointing=true").shadow
    assert shadow.verdict == "pass"
    assert "do not repeat their bits" in shadow.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_noise_against_noise_is_no_finding(tmp_path, seed):
    """With one token, the queries' and keys' gradients are nothing but rounding."""
    shadow = train(tmp_path, "shadow=step", "seq_len=1", f"seed={seed}", f"model.qk_norm={seed % 2 == 1}").shadow
    assert shadow.findings == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("a", "precision=fp16 steps=60"),
        ("ab", "precision=bf16 optimizer.lr=1e-2 steps=150"),
        (None, "precision=fp16 model.init_std=1e-4 steps=20"),
        (None, "precision=fp16 seq_len=1 batch_size=1 steps=30"),
        (None, "precision=bf16 seq_len=1 batch_size=1 steps=30"),
    ],
)
def test_a_gradient_that_cancels_or_underflows_is_no_corruption(tmp_path, text, settings):
    (tmp_path / "text.txt").write_text(text * 20_000 if text else "")
    data = [f"data.train={tmp_path}/text.txt", f"data.eval={TEXT}"] if text else []
    assert train(tmp_path / "run", "shadow=step", *data, *settings.split()).shadow.findings == ()


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1 + 1e-6, "pass"), (2.0, "fail")])
def test_without_determinism_the_second_pass_may_differ_by_rounding_alone(tmp_path, monkeypatch, factor, verdict):
    rope, steps, calls = CpuOps.rope, [], itertools.count()

    def varying(self, *arguments):
        result = rope(self, *arguments)
        result.data.mul_(factor if len(steps) == 3 and next(calls) == 0 else 1)
        return result

    monkeypatch.setattr(CpuOps, "rope", varying)
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        summary = train(tmp_path, *WATCHED, "precision=fp32", "activation_checkpointing=true", "deterministic=false")
    assert summary.shadow.verdict == verdict

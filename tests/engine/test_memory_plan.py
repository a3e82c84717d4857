"""What `auto` recomputes, keeps and reduces, by the memory that there is."""

import json
from dataclasses import replace

import pytest
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import SMALL, train
from vktrain.backend import Memory, Ops
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.model.memory import layers_kept_between_passes
from vktrain.record.directory import RunDirectory
from vktrain.train.build import build_components, make_plan
from vktrain.train.memory_plan import Devices, plan_memory, training_bytes, with_earlier_sums
from vktrain_cpu import CpuBackend

GIB, LOGITS = 1 << 30, Ops.logits_per_chunk


def planned(*settings, gib, ranks=8):
    config = load_config(["qwen3_8b", "precision=bf16", *settings])
    return plan_memory(config, Devices(ranks, gib and gib * GIB, 8), LOGITS)


def test_less_memory_gives_up_whole_gradients_then_gathered_weights_then_activations():
    plans = {gib: planned(gib=gib) for gib in range(180, 40, -10)}
    choices = [
        (not plan.recomputed_layers, plan.engine.keep_gathered, plan.engine.reduce_once) for plan in plans.values()
    ]
    assert [sum(kept) for kept in dict.fromkeys(choices)] == [3, 2, 1, 0]
    assert {(True, True, False), (True, False, False)} < set(choices)
    for gib, plan in plans.items():
        assert training_bytes(plan, 8, LOGITS) <= 0.85 * gib * GIB
        if count := plan.recomputed_layers:
            assert training_bytes(replace(plan, activation_checkpointing=count - 1), 8, LOGITS) > 0.85 * gib * GIB


@pytest.mark.parametrize(("recomputed", "kept"), [(0, 4), (2, 2), (3, 1), (4, 0)])
def test_weights_stay_gathered_between_passes_only_in_the_place_of_activations(recomputed, kept):
    # A layer has 72 KiB of BF16 weights. It saves 90 KiB of 32 tokens, or 8 KiB if it is recomputed.
    config = load_config([*SMALL, "precision=bf16", "model.layers=4", f"activation_checkpointing={recomputed}"])
    assert layers_kept_between_passes(config, rows=1) == kept


def test_no_layer_is_recomputed_where_that_saves_next_to_nothing():
    assert planned("engine=ddp", "seq_len=16", gib=160, ranks=1).activation_checkpointing is not True
    assert planned("engine=ddp", "seq_len=16", "precision=fp32", gib=140, ranks=1).activation_checkpointing is False


def test_unknown_memory_is_spent_on_nothing():
    plan = planned(gib=None, ranks=32)
    assert (plan.recomputed_layers, *vars(plan.engine).values()) == (0, "fsdp", False, False, 32)


@pytest.mark.parametrize(("gib", "shard_ranks"), [(180, 32), (130, 8), (80, 32)])
def test_shards_stay_within_a_node_if_every_pass_sends_them_and_that_costs_no_recomputing(gib, shard_ranks):
    assert planned(gib=gib, ranks=32).engine.shard_ranks == shard_ranks


@pytest.mark.parametrize("setting", ["shadow=twin", "activation_checkpointing=true", "engine.keep_gathered=false"])
@pytest.mark.parametrize("gib", [180, 130])
def test_a_key_that_changes_no_bit_leaves_the_order_of_sums_alone(setting, gib):
    plain, changed = (planned(*settings, gib=gib, ranks=32).engine for settings in ([], [setting]))
    assert (changed.reduce_once, changed.shard_ranks) == (plain.reduce_once, plain.shard_ranks)


def test_a_resume_keeps_the_order_of_sums_unless_the_ranks_change(tmp_path):
    fsdp = ["engine=fsdp", "micro_batch_size=2", "steps=2"]
    try:
        train(tmp_path, *fsdp, "engine.reduce_once=true", "stop_at=1")
        train(tmp_path, *fsdp)
    finally:
        dist.destroy_process_group()
    record = RunDirectory(tmp_path).read_run()
    assert (record.config.engine.reduce_once, len(record.starts)) == (True, 2)
    assert with_earlier_sums(load_config([*SMALL, *fsdp]), 2, record).engine.reduce_once == "auto"


def test_a_run_in_little_memory_recomputes_some_layers_and_changes_no_bit(tmp_path, monkeypatch):
    settings = ["model.layers=4", "steps=2"]
    plain = train(tmp_path / "plain", *settings)
    needed = training_bytes(load_config([*SMALL, *settings]), 1, LOGITS)
    monkeypatch.setattr(CpuBackend, "memory", lambda self: Memory(0, needed))
    assert train(tmp_path / "tight", *settings).weights_sha256 == plain.weights_sha256
    chosen = [json.loads((tmp_path / run / "run.json").read_text())["config"] for run in ("plain", "tight")]
    assert chosen[0]["activation_checkpointing"] is False
    assert type(chosen[1]["activation_checkpointing"]) is int


def test_each_recomputed_layer_adds_the_same_flops():
    def flops(value):
        config = load_config([*SMALL, "model.layers=3", f"activation_checkpointing={value}"])
        components = build_components(make_plan(config), World())
        with FlopCounterMode(display=False) as counter:
            components.engine.accumulate(components.loader.step(1).micro_batches)
        return counter.get_total_flops()

    none, one, every, too_many = map(flops, ("false", 1, "true", 9))
    assert every - none == too_many - none == 3 * (one - none) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("engine=fsdp engine.shard_ranks=2", r"engine.shard_ranks \(2\) must divide the number of ranks \(1\)"),
        ("engine.reduce_once=true", "engine.reduce_once is FSDP's, and ddp would ignore it"),
        ("activation_checkpointing=-1", "must be auto or true or false or a whole number"),
    ],
)
def test_a_key_that_cannot_hold_is_refused(tmp_path, settings, message):
    with pytest.raises(VktrainError, match=message):
        train(tmp_path, *settings.split())

"""The real libraries under torchrun. A test's cases share one launch, which trains only those that are selected."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.harness import SMALL, column, launch_each, launch_in_turn, train
from vktrain.bench.speed import Bench
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.engine.base import EngineArgs, join_group
from vktrain.engine.ddp import DdpEngine
from vktrain.errors import VktrainError

pytestmark = pytest.mark.slow

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3", "accelerate"]
ENGINES += [f"{engine} optimizer=muon" for engine in ("ddp", "fsdp engine.shard_ranks=1", "zero1", "zero3")]
ENGINES += ["fsdp optimizer=muon"]
SHARDED = ["fsdp model.tied=false model.experts=8 model.dense_layers=[0]", "zero3", "zero2 optimizer=muon"]
SHARDED += ["zero2 precision=int8 base_precision=bf16"]
# Seven windows divide evenly among no ranks, and the clip is low enough to bite at every step.
WORK = ["steps=10", "batch_size=7", "micro_batch_size=2", "optimizer.clip=0.5"]
WATCHED = ["shadow=step", "shadow.every=10"]
BF16 = [
    *WORK,
    "steps=4",
    "precision=bf16",
    "model.qk_norm=true",
    "model.mask_documents=true",
    "model.end_of_document=32",
]
FAULTS = {
    "fsdp backward_shrink:rank=1": ("op", 1),
    "zero3 attention_dq_zero:rank=2": ("op", 2),
    "fsdp bf16_reduce": ("reduce", None),
    "fsdp unsynced_accumulation": ("reduce", None),
    "zero2 divided_twice": ("reduce", None),
    "fsdp divided_twice:rank=1": ("reduce", 1),
    "zero3 labels_shifted_twice": ("step", None),
    "fsdp bf16_masters:rank=2": ("update", 2),
    "zero1 bf16_masters:rank=2": ("update", 2),
    "zero3 detached_optimizer:rank=1": ("update", 1),
    "fsdp muon_not_orthogonalized:rank=1": ("update", 1),
    "fsdp muon_by_shard:rank=2": ("update", 2),
    "zero2 muon_partly_reduced": ("update", None),
}


def selected(request, parameter):
    """The values of `parameter` in those of the selected tests that use the requesting fixture."""
    tests = [test for test in request.session.items if test.path == request.path]
    return dict.fromkeys(test.callspec.params[parameter] for test in tests if request.fixturename in test.fixturenames)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    train(out, *WORK, "micro_batch_size=7")
    assert min(column(out, "grad_norm")) > 0.5
    return out


@pytest.fixture(scope="module")
def one_process_with_muon(tmp_path_factory):
    out = tmp_path_factory.mktemp("muon")
    train(out, *WORK, "micro_batch_size=7", "optimizer=muon")
    return out


@pytest.fixture(scope="module")
def healthy(request, tmp_path_factory):
    cases = {engine: [*WORK, *WATCHED, *f"engine={engine}".split()] for engine in selected(request, "engine")}
    return launch_each(tmp_path_factory.mktemp("healthy"), cases, ranks=3)


@pytest.fixture(scope="module")
def plain_and_resumed(request, tmp_path_factory):
    runs = []
    for engine in selected(request, "engine"):
        plain = [*BF16, *f"engine={engine}".split()]
        watched = [*plain, "shadow=step", "shadow.every=2"]
        lean = ["activation_checkpointing=1", "engine.keep_gathered=false"] if "fsdp" in engine else []
        stopped = [*watched, "stop_at=2", "activation_checkpointing=true", *lean]
        runs += [(f"plain {engine}", plain), (f"resumed {engine}", stopped), (f"resumed {engine}", watched)]
    return launch_in_turn(tmp_path_factory.mktemp("resumed"), runs, ranks=3)


@pytest.fixture(scope="module")
def faulty(request, tmp_path_factory):
    cases = {}
    for name in selected(request, "name"):
        engine, fault = name.split()
        cases[name] = ["steps=1", "precision=bf16", *WATCHED, f"engine={engine}", f"fault={fault}"]
        cases[name] += ["micro_batch_size=2"] * (engine == "fsdp")
    return launch_each(tmp_path_factory.mktemp("faulty"), cases, ranks=3)


def eval_losses(out):
    return json.loads((out / "eval.json").read_text())["losses"]


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_follows_one_process(request, healthy, engine):
    summary, out = healthy[engine], Path(healthy[engine]["out"])
    one_process = request.getfixturevalue("one_process_with_muon" if "muon" in engine else "one_process")
    assert (summary["engine"], summary["world_size"]) == (engine.split()[0], 3)
    # Each rank has made only its own part of the initial weights.
    hashes = [json.loads((run / "run.json").read_text())["hashes"] for run in (out, one_process)]
    assert hashes[0] == hashes[1]
    for figure in ("loss", "grad_norm"):
        assert column(out, figure) == pytest.approx(column(one_process, figure), abs=1e-5, rel=0)
    assert eval_losses(out) == pytest.approx(eval_losses(one_process), abs=1e-5, rel=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_shadow_runs_every_check_on_every_rank(healthy, engine):
    shadow = healthy[engine]["shadow"]
    assert shadow["verdict"] == "pass"
    covered = {check: (seen["ranks"], seen["unchecked"]) for check, seen in shadow["coverage"].items()}
    assert covered == dict.fromkeys(
        ["op", "block", "reduce", "step", "update", "replicas", "evaluation"], ([0, 1, 2], [])
    )


@pytest.mark.parametrize("engine", SHARDED)
def test_watching_recomputing_and_resuming_change_no_bit(plain_and_resumed, engine):
    resumed = plain_and_resumed[f"resumed {engine}"]
    assert (resumed["status"], resumed["shadow"]["verdict"]) == ("finished", "pass")
    assert resumed["weights_sha256"] == plain_and_resumed[f"plain {engine}"]["weights_sha256"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_under_a_sharded_engine_is_placed(faulty, name):
    check, rank = FAULTS[name]
    first = faulty[name]["shadow"]["findings"][0]
    assert first["check"] == check
    if rank is not None:
        assert first["rank"] == rank
        assert "on rank" not in first["message"]


def test_a_run_moves_between_engines_and_numbers_of_ranks(one_process, one_process_with_muon, tmp_path):
    muon = [*WORK, "optimizer=muon"]
    first = {"moved": [*WORK, "engine=zero2", "stop_at=2"], "muon": [*muon, "engine=accelerate", "stop_at=2"]}
    launch_each(tmp_path, first, ranks=2)
    stops = {"fsdp": 4, "zero3": 5, "ddp": 6, "zero1": 7}
    runs = [("moved", [*WORK, f"engine={engine}", f"stop_at={stop}"]) for engine, stop in stops.items()]
    launch_in_turn(tmp_path, [*runs, ("muon", [*muon, "engine=fsdp", "stop_at=5"])], ranks=3)
    train(tmp_path / "muon", *muon)
    assert column(tmp_path / "muon", "loss") == pytest.approx(column(one_process_with_muon, "loss"), abs=1e-5, rel=0)
    train(tmp_path / "moved", *WORK)
    assert column(tmp_path / "moved", "loss") == pytest.approx(column(one_process, "loss"), abs=1e-5, rel=0)
    starts = json.loads((tmp_path / "moved/run.json").read_text())["starts"]
    moves = [(start["after_step"], start["world_size"], start["changed"].get("engine.name")) for start in starts]
    assert moves == [(0, 2, None), (2, 3, "fsdp"), (4, 3, "zero3"), (5, 3, "ddp"), (6, 3, "zero1"), (7, 1, "ddp")]


def test_exact_gives_one_hash_on_any_ranks_also_when_they_change(tmp_path):
    # Muon brings an AdamW with it.
    exact = [*BF16, "exact=true", "optimizer=muon"]
    two = launch_each(tmp_path, {"two": [*exact, "micro_batch_size=5"], "moved": [*exact, "stop_at=1"]}, ranks=2)["two"]
    three = launch_each(tmp_path, {"three": [*exact, *WATCHED], "moved": [*exact, "stop_at=3"]}, ranks=3)["three"]
    torch.set_num_threads(2)
    try:
        alone = [train(tmp_path / name, *exact).weights_sha256 for name in ("one", "moved")]
    finally:
        torch.set_num_threads(1)
    assert len({*alone, two["weights_sha256"], three["weights_sha256"]}) == 1
    assert three["shadow"]["verdict"] == "pass"
    assert column(tmp_path / "two", "loss") == column(tmp_path / "three", "loss") == column(tmp_path / "one", "loss")


def test_exact_computes_the_same_step(one_process, tmp_path):
    train(tmp_path, *WORK, "exact=true")
    assert column(tmp_path, "loss") == pytest.approx(column(one_process, "loss"), abs=1e-5, rel=0)


@pytest.mark.parametrize("setting", ["engine=fsdp", "compile=true", "deterministic=false"])
def test_exact_refuses_what_would_break_it(tmp_path, setting):
    with pytest.raises(VktrainError, match=f"exact=true cannot hold, because {setting}"):
        train(tmp_path, "exact=true", setting)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(VktrainError, match=r"pip install 'vktrain\[deepspeed\]'"):
        train(tmp_path, "engine=zero2")


def test_accelerate_never_becomes_another_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(VktrainError, match="ACCELERATE_USE_DEEPSPEED"):
        train(tmp_path, "engine=accelerate")


def test_accelerate_takes_no_divisor_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    for engine in ("ddp", "accelerate"):
        train(tmp_path / engine, "steps=1", f"engine={engine}")
    assert column(tmp_path / "accelerate", "grad_norm") == column(tmp_path / "ddp", "grad_norm")


def test_ddp_sums_gradients_while_the_last_backward_pass_is_still_running(monkeypatch):
    bench = Bench(load_config([*SMALL, "model.width=256", "model.ffn=512", "micro_batch_size=4"]), World())
    model, events = bench.components.engine.model, []
    all_reduce = dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda *args, **kwargs: events.append("sum") or all_reduce(*args, **kwargs))
    model.layers[0].qkv.register_hook(lambda _: events.append("first layer"))
    join_group(args := EngineArgs(bench.plan.config, bench.plan.backend, World(size=2), lambda _: model))
    try:
        engine = DdpEngine(args)
        # DDP lays out its buckets after the first step.
        for number in (1, 2):
            events.clear()
            engine.accumulate(bench.components.loader.step(number).micro_batches)
        # As the group's last owner, DDP would hold the GIL while it waits for a thread that needs it.
        del engine
    finally:
        dist.destroy_process_group()
    assert events[:3] == ["first layer", "sum", "first layer"]

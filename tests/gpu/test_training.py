"""Healthy runs pass on the GPU, and keep the promises about bits."""

import json

import pytest
import torch

from tests.harness import SMALL, column, launch_each, train, vktrain
from vktrain.bench.speed import Bench
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World

CUDA = ["backend=cuda", "precision=bf16"]
WATCHED = [*CUDA, "shadow=step", "shadow.every=10", "steps=30", "seq_len=128"]
WIDE = ["model.width=256", "model.ffn=512"]
DOCUMENTS = ["model.mask_documents=true", "model.end_of_document=10"]

HEALTHY = {
    "bf16": [],
    "fp16": ["precision=fp16"],
    "fp32": ["precision=fp32"],
    "compiled": ["compile=true", *WIDE, "batch_size=7", "micro_batch_size=2"],
    "compiled fp16": ["compile=true", "precision=fp16", "model.qk_norm=true"],
    "compiled fp32": ["compile=true", "precision=fp32"],
    "heads of 256": ["compile=true", *WIDE, "model.head_size=256", "model.heads=8", "seq_len=256", "batch_size=4"],
    "long windows": [
        *WIDE,
        "model.layers=1",
        "model.kv_heads=1",
        "seq_len=2048",
        "batch_size=1",
        "data.eval_windows=2",
    ],
    "documents": ["compile=true", *DOCUMENTS],
    "recomputed": ["compile=true", "activation_checkpointing=true"],
    "fsdp in passes": ["engine=fsdp", "engine.reduce_once=true", "micro_batch_size=1", "model.tied=false"],
    "paged": ["shadow.paged=true", "model.tied=false"],
    "on the host": ["shadow.device=host"],
    "exact": ["exact=true", "steps=3", "shadow.every=1", "seq_len=32"],
    **{engine: [f"engine={engine}"] for engine in ("fsdp", "zero1", "zero2", "zero3", "accelerate")},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_passes(tmp_path, case):
    if case.startswith("zero"):
        pytest.importorskip("deepspeed")
    summary = train(tmp_path, *WATCHED, *HEALTHY[case])
    assert (summary.status, summary.shadow.verdict) == ("finished", "pass"), summary.shadow.reason


@pytest.mark.rehearsed
def test_a_compiled_head_in_chunks_with_a_padded_vocabulary_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("vktrain_cuda.backend.logits_per_chunk", lambda memory_bytes: 100 * 1027)
    settings = ["compile=true", "model.vocab_size=1027", "data.tokenizer=bytes", "steps=2", "model.layers=1"]
    shadow = train(tmp_path, *CUDA, "shadow=step", *settings).shadow
    assert shadow.verdict == "pass", shadow.reason


@pytest.mark.parametrize(
    ("asked", "settings", "kernel"),
    [
        *((kernel, [], kernel) for kernel in ("cudnn", "flash", "efficient", "flex", "math")),
        ("auto", ["precision=fp32"], "efficient"),
        ("auto", DOCUMENTS, "flex"),
        ("auto", [*DOCUMENTS, "compile=false", "seq_len=700"], "flex"),
        ("efficient", DOCUMENTS, "efficient"),
    ],
)
def test_each_attention_kernel_runs_when_asked_for_and_passes(tmp_path, asked, settings, kernel):
    common = [*WIDE, "seq_len=512", "steps=4", "compile=true", f"backend=cuda:attention={asked}"]
    shadow = train(tmp_path, *WATCHED, *common, *settings).shadow
    assert shadow.verdict == "pass", shadow.reason
    assert json.loads((tmp_path / "run.json").read_text())["starts"][0]["provenance"]["attention"] == kernel
    bench = Bench(load_config([*SMALL, *CUDA, *common, *settings]), World())
    with torch.profiler.profile() as profile:
        bench.time(1)
    names = " ".join(event.key for event in profile.key_averages())
    marks = {name: f"_scaled_dot_product_{name}_attention" for name in ("cudnn", "flash", "efficient")}
    assert [name for name, mark in marks.items() if mark in names] == [kernel] * (kernel in marks)


def test_fp32_losses_are_those_of_the_cpu(tmp_path):
    train(tmp_path / "cpu")
    train(tmp_path / "cuda", "backend=cuda")
    assert column(tmp_path / "cuda", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_neither_the_shadow_nor_a_resume_changes_a_bit(tmp_path, compiled):
    settings = [*CUDA, *WIDE, "seq_len=512", "batch_size=2", "deterministic=true", f"compile={compiled}"]
    alone = train(tmp_path / "alone", *settings)
    train(tmp_path / "watched", *settings, "shadow=twin", "stop_at=3")
    watched = train(tmp_path / "watched", *settings, "shadow=twin")
    assert (watched.weights_sha256, watched.shadow.verdict) == (alone.weights_sha256, "pass")


@pytest.mark.parametrize(
    "settings",
    [
        ["compile=true"],
        ["compile=true", "model.experts=8"],
        ["precision=fp16"],
        ["optimizer=muon"],
        ["compile=true", "seq_len=512", *DOCUMENTS],
    ],
)
def test_a_step_never_waits_for_the_device_or_compiles_again(settings, monkeypatch):
    monkeypatch.setattr("vktrain_cuda.backend.logits_per_chunk", lambda memory_bytes: 64 * 1027)
    head = ["model.vocab_size=1027", "data.tokenizer=bytes"]
    bench = Bench(load_config([*SMALL, *CUDA, *head, "micro_batch_size=3", *settings]), World())
    engine, loader = bench.components.engine, bench.components.loader
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            updates = [engine.update(engine.accumulate(step.micro_batches), step.lr) for step in loader.steps(3, 5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not updates[-1].halted


def test_two_ranks_that_share_the_gpu_follow_one(tmp_path):
    """NCCL refuses two ranks on one GPU, so gloo carries the collectives."""
    settings = ["backend=shared_gpu", "shadow=twin", "shadow.every=2", "micro_batch_size=3"]
    cases = {"ddp": settings, "fsdp": [*settings, "engine=fsdp"]}
    summaries = launch_each(tmp_path, cases, ranks=2)
    train(tmp_path / "one", "backend=cuda")
    for name, summary in summaries.items():
        assert summary["shadow"]["verdict"] == "pass", summary["shadow"]["reason"]
        assert column(tmp_path / name, "loss") == pytest.approx(column(tmp_path / "one", "loss"), rel=1e-5)


def test_a_run_is_scored_and_continues_text_as_on_the_cpu(tmp_path):
    def on(backend, *command):
        done = vktrain(*command, f"backend={backend}", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    summary = train(tmp_path, "backend=cuda", "steps=60")
    assert on("cuda", "eval", tmp_path)["loss"] == pytest.approx(summary.eval_loss, rel=1e-5)
    texts = [on(backend, "generate", tmp_path, "def ", "temperature=0")["text"] for backend in ("cuda", "cpu")]
    assert texts[0] == texts[1]

import json
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from typer.testing import CliRunner

from tests.harness import SMALL, vktrain
from vktrain.bench.speed import Bench, Method, measure_speed
from vktrain.cli import app
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain_cpu import CpuBackend


def test_a_row_has_mfu_from_a_given_peak_its_phases_and_a_trace(tmp_path):
    row = measure_speed(load_config(SMALL), World(), Method(2, 2, peak_flops=1e12, traces=tmp_path))
    # Two layers of qkv, out, gate_up and down; the head; and attention over 33 / 2 keys on average.
    flops_per_token = 6 * (2 * 64 * (128 + 64 + 256 + 128) + 64 * 256 + 2 * 64 * 33)
    assert row.mfu == pytest.approx(row.tokens_per_s * flops_per_token / 1e12)
    # torchtitan: 6 for each parameter of a tied model, and 12 x layers x width x context.
    assert row.mfu_torchtitan == pytest.approx(row.tokens_per_s * (6 * 90_432 + 12 * 2 * 64 * 32) / 1e12)
    assert list(row.step_s) == ["data", "forward", "backward", "reduce", "update"]
    assert min(row.step_s.values()) > 0
    (trace,) = tmp_path.iterdir()
    assert "aten::mm" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert (row.verdict, row.trace) == ("pass", str(trace))


def test_an_8_bit_row_says_which_peak_its_mfu_is_against(monkeypatch):
    monkeypatch.setattr(CpuBackend, "peak_flops", lambda _, precision: {"bf16": 989e12, "fp8": 1979e12}[precision])
    monkeypatch.setattr("vktrain.bench.speed.matmul_rate", lambda *_: 1.0)
    settings = ["precision=fp8", "base_precision=bf16", "model.layers=1", "--rounds=1", "--steps-per-round=1"]
    printed = CliRunner().invoke(app, ["bench", *SMALL, *settings]).stdout
    assert "MFU is against the bf16 peak of 989 TFLOP/s, not against that of fp8" in printed


def test_a_fast_backend_that_is_wrong_fails_beside_its_speed():
    done = CliRunner().invoke(app, ["bench", *SMALL, "backend=weak", "--rounds=1"])
    assert done.exit_code == 1
    assert "FAIL: linear backward" in done.stdout


@pytest.mark.slow
def test_lists_give_a_row_each_and_one_that_cannot_run_hides_no_other():
    done = vktrain("bench", *SMALL, "backend=cpu,unplugged", "engine=fsdp", "--ranks=2", "--rounds=1", "--json")
    result = json.loads(done.stdout)
    assert [(row["engine"], row["world_size"], row["verdict"]) for row in result["rows"]] == [("fsdp", 2, "pass")]
    assert (list(result["failed"]), done.returncode) == (["backend=unplugged precision=fp32 engine=fsdp on 2 ranks"], 2)


def test_the_ranks_of_a_row_share_the_threads(monkeypatch):
    threads = []

    def run(command, env, **options):
        threads.append(env.get("OMP_NUM_THREADS"))
        return subprocess.CompletedProcess(command, 0, '{"rows": []}')

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr("vktrain.cli.bench.subprocess", SimpleNamespace(run=run))
    assert CliRunner().invoke(app, ["bench", *SMALL, "--ranks=1,2,16"]).exit_code == 0
    assert threads == [None, "4", "1"]


@pytest.mark.parametrize("setting", ["precision=bf16", "activation_checkpointing=true"])
def test_all_layers_and_steps_share_one_graph_even_when_checked(monkeypatch, setting):
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(CpuBackend, "compile", lambda _, block: torch.compile(block, backend=counter, dynamic=False))
    monkeypatch.setattr(CpuBackend, "why_no_compiler", lambda _: None)
    bench = Bench(load_config([*SMALL, "compile=true", "batch_size=7", "micro_batch_size=2", setting]), World())
    assert bench.check().verdict == "pass"
    assert counter.frame_count == 1

"""`train --dry-run --chip`, and the refusal of a run that cannot fit. benchmarks/scale.py checks the counts."""

import json
import re

import pytest
from typer.testing import CliRunner

from tests.harness import train
from vktrain.backend import Memory
from vktrain.cli import app
from vktrain.errors import VktrainError
from vktrain_cpu import CpuBackend

GIB, QWEN3_8B = 1 << 30, 8_190_735_360


def dry_run(*arguments):
    return CliRunner().invoke(app, ["train", *arguments, "--dry-run"])


def plan(*arguments):
    return json.loads(dry_run(*arguments, "--json").stdout)


def test_qwen3_8b_fits_8_b200s_with_the_shadow_and_not_with_the_twin():
    planned = plan("qwen3_8b", "shadow=step", "--chip", "B200", "--ranks", "8")
    off, step, twin = planned["memory_by_shadow_mode"].values()
    assert (planned["fits"], planned["config"]["backend"], planned["config"]["precision"]) == (True, "cuda", "bf16")
    assert planned["config"]["activation_checkpointing"] is False
    assert planned["config"]["engine"] == {"name": "fsdp", "keep_gathered": True, "reduce_once": True, "shard_ranks": 8}
    assert planned["checkpoint_bytes"] == 12 * QWEN3_8B
    assert 16 * QWEN3_8B / 8 < off["device_bytes"] < step["device_bytes"] < 178 * GIB < twin["device_bytes"]
    assert step["device_bytes"] - off["device_bytes"] < 40 * GIB
    assert 12 * QWEN3_8B / 8 < step["host_bytes"] <= 16 * GIB
    assert twin["fits"] is False
    at_the_peak = 6 * QWEN3_8B * 1024 * 4096 / 8 / 2250e12
    assert at_the_peak < planned["seconds"]["step"] < 4 * at_the_peak
    assert planned["seconds"]["opening_replays"] <= 120 < planned["seconds"]["until_covered"]


def test_a_dry_run_says_what_the_memory_plan_chose():
    said = dry_run("qwen3_8b", "--chip", "h100", "--ranks", "8").stdout
    assert re.search(
        r"recomputes \d of 36 layers, gathers weights once a pass for 36 layers, reduces gradients in", said
    )


def test_a_replays_cost_does_not_grow_with_the_batch():
    small, large = (plan("llama_1b", f"batch_size={size}", "--chip", "h100")["replay"] for size in (8, 8000))
    assert small["reference_flops"] == large["reference_flops"] > 0
    assert small["downloaded_bytes"] == large["downloaded_bytes"]


def test_muons_replay_takes_longer_for_many_small_experts_than_for_few_of_the_same_weights():
    common = ["qwen3_30b_a3b", "optimizer=muon", "shadow=step", "--chip", "b200", "--ranks", "8"]
    many, few = plan(*common), plan(*common, "model.experts=32", "model.experts_per_token=2", "model.expert_ffn=3072")
    assert many["replay"]["reference_flops"] < few["replay"]["reference_flops"]
    assert many["seconds"]["opening_replays"] > few["seconds"]["opening_replays"]


@pytest.mark.parametrize("chip", ["h100", "910b"])
def test_the_keys_that_it_advises_make_a_run_fit(chip):
    settings = ["qwen3_8b", "shadow=twin", "engine=ddp", "micro_batch_size=16", "--chip", chip, "--ranks", "16"]
    planned = plan(*settings)
    assert planned["fits"] is False
    assert plan(*settings, *re.findall(r"[\w.]+=\w+", planned["advice"]))["fits"] is True


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--chip", "b20"], "b200"), (["--chip", "910b", "backend=cuda"], "backend=ascend")]
)
def test_a_wrong_chip_is_refused(arguments, message):
    done = dry_run(*arguments)
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_a_run_that_cannot_fit_is_refused_before_it_reads_or_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda self: Memory(0, GIB))
    monkeypatch.setattr("vktrain.train.build.load_corpus", lambda *_: pytest.fail("the corpus was read"))
    with pytest.raises(VktrainError, match=r"(?s)needs about .* 1\.0 GiB are free.*micro_batch_size=\d+"):
        train(tmp_path / "run", "batch_size=100000")
    assert not (tmp_path / "run").exists()

import pytest
import torch

import honest_kernels
import vktrain_cpu.ops
from tests.harness import column, rows, train
from vktrain.backend.ops import OP_NAMES
from vktrain.engine import optimizer
from vktrain.errors import VktrainError

EVERY_STEP = ["shadow=step", "shadow.every=1"]


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("backend", honest_kernels.BACKENDS)
def test_honest_kernels_that_round_differently_pass(tmp_path, monkeypatch, backend, precision):
    monkeypatch.syspath_prepend(honest_kernels.register(tmp_path / "plugins")[0])
    summary = train(tmp_path / "run", *EVERY_STEP, f"backend={backend}", f"precision={precision}", "model.qk_norm=true")
    assert (summary.shadow.verdict, summary.shadow.checks) == ("pass", 6)


def test_the_path_for_processors_with_bf16_instructions_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(vktrain_cpu.ops, "_NATIVE", {torch.float32, torch.bfloat16})
    summary = train(tmp_path, *EVERY_STEP, "precision=bf16", "seq_len=200", "batch_size=2", "steps=3")
    assert summary.shadow.verdict == "pass"


def test_the_control_follows_a_declared_format(tmp_path):
    assert train(tmp_path, *EVERY_STEP, "backend=tf32_declared").shadow.verdict == "pass"


def test_coverage_names_the_layers_that_the_budget_did_not_reach(tmp_path):
    shadow = train(tmp_path, "shadow=step", "steps=1", "model.layers=3").shadow
    assert shadow.verdict == "pass"
    assert set(shadow.coverage["op"].checked) == {*OP_NAMES, "embedding", "layers.0", "head"}
    assert shadow.coverage["op"].unchecked == shadow.coverage["update"].unchecked == ("layers.1", "layers.2")
    assert shadow.coverage["step"].unchecked == ()
    assert 0 < shadow.overhead < 1


def test_a_step_that_the_scaler_skips_is_logged_and_not_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_LOSS_SCALE", 2.0**23)
    summary = train(tmp_path / "long", "shadow=step", "shadow.every=100", "precision=fp16", "steps=12")
    first_applied = next(row["step"] for row in rows(tmp_path / "long") if not row.get("skipped"))
    log = rows(tmp_path / "long", "shadow.jsonl")
    assert [row["step"] for row in log if "skipped" in row] == list(range(1, first_applied)) != []
    assert {row["step"] for row in log if "check" in row} == {first_applied}
    assert summary.shadow.verdict == "pass"
    assert train(tmp_path / "short", "shadow=step", "precision=fp16", "steps=1").shadow.verdict == "inconclusive"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_nan_gradient_that_the_control_does_not_share_is_a_finding(tmp_path, precision):
    summary = train(tmp_path, "shadow=step", "backend=nan_gradient", f"precision={precision}", "steps=30")
    assert (summary.status, summary.shadow.findings[0].op) == ("failed", "swiglu")
    assert "NaN" in summary.shadow.findings[0].message


def test_a_nan_between_checks_is_traced_to_its_op_and_step(tmp_path):
    summary = train(tmp_path, "shadow=step", "shadow.every=100", "backend=nan", "steps=30")
    first = summary.shadow.findings[0]
    assert (first.op, first.direction, first.step) == ("rms_norm", "forward", summary.steps + 1)


def test_an_overflow_that_the_control_shares_is_blamed_on_the_precision(tmp_path):
    shadow = train(tmp_path, "shadow=step", "precision=fp16", "model.init_std=300").shadow
    assert (shadow.verdict, shadow.findings) == ("inconclusive", ())
    assert "precision policy" in shadow.notes[0]


def test_on_fail_stop_saves_and_a_resume_keeps_the_verdict(tmp_path):
    settings = ["shadow=step", "shadow.every=3", "shadow.on_fail=stop", "fault=norm_backward:step=2"]
    stopped = train(tmp_path, *settings)
    assert (stopped.status, stopped.steps) == ("failed", 3)
    assert (tmp_path / "checkpoints/step-00000003").exists()
    resumed = train(tmp_path, *settings, "shadow.on_fail=warn")
    assert (resumed.status, resumed.shadow.findings[0]) == ("finished", stopped.shadow.findings[0])


def test_a_twin_that_is_cut_short_is_compared_at_its_last_step(tmp_path):
    twin = train(tmp_path, "shadow=twin", "shadow.twin_steps=3").shadow.twin
    assert ["twin_loss" in row for row in rows(tmp_path)] == [True] * 3 + [False] * 3
    assert (twin.steps, twin.windows) == (3, 10)
    assert abs(twin.difference) < 1e-5


def test_the_twin_inherits_no_fault(tmp_path):
    train(tmp_path / "healthy")
    train(tmp_path / "faulty", "shadow=twin", "fault=labels_shifted_twice", "precision=bf16")
    assert column(tmp_path / "faulty", "twin_loss") == pytest.approx(column(tmp_path / "healthy", "loss"), abs=1e-5)


def test_an_unknown_shadow_device_is_refused(tmp_path):
    with pytest.raises(VktrainError, match=r"shadow\.device must be"):
        train(tmp_path, "shadow=step", "shadow.device=cuda")

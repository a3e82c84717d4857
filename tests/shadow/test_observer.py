import shutil
import time
from collections import Counter

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import vktrain_cpu.ops
from tests.harness import LLAMA_OPS, TEXT, column, rows, train
from vktrain.backend import Backend
from vktrain.errors import VktrainError
from vktrain.optim import protocol as optimizer

EVERY_STEP = ["shadow=step", "shadow.every=1"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("backend", ["honest_unfused", "honest_fused", "honest_reordered", "honest_flash"])
def test_honest_kernels_that_round_differently_pass(tmp_path, backend, precision):
    summary = train(tmp_path / "run", *EVERY_STEP, f"backend={backend}", f"precision={precision}", "model.qk_norm=true")
    assert (summary.shadow.verdict, summary.shadow.checks) == ("pass", 6)


@pytest.mark.slow
def test_the_path_for_processors_with_bf16_instructions_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(vktrain_cpu.ops, "_NATIVE", {torch.float32, torch.bfloat16})
    summary = train(tmp_path, *EVERY_STEP, "precision=bf16", "seq_len=200", "batch_size=2", "steps=3")
    assert summary.shadow.verdict == "pass"


@pytest.mark.slow
def test_the_control_follows_a_declared_format(tmp_path):
    shadow = train(tmp_path, *EVERY_STEP, "backend=tf32_declared").shadow
    assert shadow.verdict == "pass"
    assert "linear in fp32: E8M10 operands, E8M23 result" in shadow.reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_unusual_but_correct_ops_pass_and_keep_their_state(tmp_path):
    summaries = []
    for mode in ("off", "step"):
        torch.manual_seed(0)
        summaries.append(train(tmp_path / mode, "backend=unusual", f"shadow={mode}", "shadow.every=1"))
    assert summaries[1].shadow.verdict == "pass"
    assert summaries[0].weights_sha256 == summaries[1].weights_sha256


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("backend", "precision"), [("cpu", "bf16"), ("cpu", "fp16"), ("cpu", "fp32"), ("unusual", "fp32")]
)
def test_a_model_that_knows_its_text_by_heart_passes(tmp_path, backend, precision):
    (tmp_path / "toy.txt").write_text("abcdefgh " * 9000)
    settings = [f"data.train={tmp_path}/toy.txt", "optimizer.lr=1e-2", "steps=300", "batch_size=2", "shadow.every=20"]
    summary = train(
        tmp_path / "run", "shadow=step", f"backend={backend}", f"precision={precision}", *settings, f"data.eval={TEXT}"
    )
    assert summary.loss < 1e-3
    assert summary.shadow.verdict == "pass", summary.shadow.reason


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_in_evaluation_fails(tmp_path):
    findings = train(tmp_path, "shadow=step", "backend=wrong_in_inference", "precision=bf16").shadow.findings
    assert [finding.check for finding in findings] == ["evaluation"]


@pytest.mark.slow
def test_the_loss_scaler_cannot_hide_a_kernels_nan(tmp_path):
    first = train(
        tmp_path, "shadow=step", "backend=nan_when_large", "precision=fp16", "steps=16", "shadow.every=9"
    ).shadow.findings[0]
    assert (first.op, first.direction, first.step) == ("swiglu", "backward", 1)


@pytest.mark.slow
def test_a_nan_from_the_gradient_norm_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer.Optimizer, "grad_norm", lambda self: torch.tensor(torch.nan))
    assert train(tmp_path, "shadow=step").shadow.findings[0].op == "clip"


@pytest.mark.slow
def test_another_backend_does_not_inherit_a_pass(tmp_path):
    finished = train(tmp_path / "finished", "shadow=step")
    assert train(tmp_path / "finished", "shadow=step", "backend=weak") == finished
    assert train(tmp_path / "stopped", "shadow=step", "stop_at=3").shadow.verdict == "pass"
    resumed = train(tmp_path / "stopped", "shadow=step", "backend=unfused").shadow
    assert {coverage.first_step for coverage in resumed.coverage.values()} == {4, 6}
    assert "Earlier steps ran on cpu x 1" in resumed.notes[0]


@pytest.mark.slow
def test_a_finding_outlives_a_restart_from_before_it(tmp_path):
    failed = train(tmp_path, "shadow=step", "backend=weak", "stop_at=2").shadow
    # What a kill before the first checkpoint leaves.
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "summary.json").unlink()
    again = train(tmp_path, "shadow=step").shadow
    assert (again.verdict, again.findings[0]) == ("fail", failed.findings[0])


def test_one_step_covers_everything_and_says_what_it_could_not_see(tmp_path):
    shadow = train(tmp_path, "shadow=step", "steps=1", "model.layers=3").shadow
    assert shadow.verdict == "pass"
    assert set(shadow.coverage["op"].checked) == {*LLAMA_OPS, "embedding", "layers.0", "layers.1", "layers.2", "head"}
    assert not any(coverage.unchecked for coverage in shadow.coverage.values())
    assert "stale state" in shadow.reason


def test_the_overhead_is_the_shadows_share_of_the_time(tmp_path, monkeypatch):
    """The clock jumps in the reference and in the optimizer, by so much that the real time does not count."""
    spent, now, full_precision = Counter(), time.perf_counter, Backend.full_precision
    monkeypatch.setattr(time, "perf_counter", lambda: now() + spent.total())
    monkeypatch.setattr(Backend, "full_precision", lambda self: spent.update(shadow=1e6) or full_precision(self))
    with register_optimizer_step_post_hook(lambda *_: spent.update(training=1e7)):
        shadow = train(tmp_path, *EVERY_STEP, "steps=2").shadow
    assert spent["training"] == 2e7
    assert 0.05 < shadow.overhead < 0.95
    assert shadow.overhead == pytest.approx(spent["shadow"] / spent.total(), rel=1e-3)


@pytest.mark.slow
def test_a_step_that_the_scaler_skips_is_logged_and_not_judged(tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_LOSS_SCALE", 2.0**23)
    summary = train(tmp_path / "long", "shadow=step", "shadow.every=100", "precision=fp16", "steps=12")
    first_applied = next(row["step"] for row in rows(tmp_path / "long") if not row.get("skipped"))
    log = rows(tmp_path / "long", "shadow.jsonl")
    assert [row["step"] for row in log if "skipped" in row] == list(range(1, first_applied)) != []
    assert {row["step"] for row in log if row.get("check") == "op" and "spot" not in row} == {first_applied}
    assert summary.shadow.verdict == "pass"
    assert train(tmp_path / "short", "shadow=step", "precision=fp16", "steps=1").shadow.verdict == "inconclusive"


@pytest.mark.slow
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


@pytest.mark.slow
def test_on_fail_stop_saves_and_a_resume_keeps_the_verdict(tmp_path):
    settings = ["shadow=step", "shadow.every=3", "shadow.on_fail=stop", "fault=norm_backward:step=2"]
    stopped = train(tmp_path, *settings)
    assert (stopped.status, stopped.steps) == ("failed", 2)
    assert (tmp_path / "checkpoints/step-00000002").exists()
    resumed = train(tmp_path, *settings, "shadow.on_fail=warn")
    assert (resumed.status, resumed.shadow.findings[0]) == ("finished", stopped.shadow.findings[0])


def test_a_twin_that_is_cut_short_is_compared_at_its_last_step(tmp_path):
    twin = train(tmp_path, "shadow=twin", "shadow.twin_steps=3").shadow.twin
    assert ["twin_loss" in row for row in rows(tmp_path)] == [True] * 3 + [False] * 3
    assert (twin.steps, twin.windows) == (3, 10)
    assert abs(twin.difference) < 1e-5


def test_a_twin_that_cannot_be_allocated_changes_no_record(tmp_path, monkeypatch):
    def allocate(*arguments):
        raise torch.OutOfMemoryError("no room")

    train(tmp_path, "shadow=twin", "stop_at=2")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
    monkeypatch.setattr("vktrain.shadow.native.twin.Twin.__init__", allocate)
    with pytest.raises(VktrainError, match="no room"):
        train(tmp_path, "shadow=twin")
    assert {path: path.read_bytes() for path in tmp_path.glob("*.json*")} == before


@pytest.mark.slow
def test_the_twin_inherits_no_fault(tmp_path):
    train(tmp_path / "healthy")
    train(tmp_path / "faulty", "shadow=twin", "fault=labels_shifted_twice", "precision=bf16")
    assert column(tmp_path / "faulty", "twin_loss") == pytest.approx(column(tmp_path / "healthy", "loss"), abs=1e-5)


def test_an_unknown_shadow_device_is_refused(tmp_path):
    with pytest.raises(VktrainError, match=r"shadow\.device must be"):
        train(tmp_path, "shadow=step", "shadow.device=cuda")


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_finding_outranks_a_crash_whose_traceback_can_still_be_seen(tmp_path, monkeypatch, capsys, is_asked):
    def lose_the_device(*_):
        raise RuntimeError("the device is gone")

    monkeypatch.setattr("vktrain.shadow.native.observer.ShadowObserver.on_end", lose_the_device)
    monkeypatch.setenv("VKTRAIN_TRACEBACK", "1" * is_asked)
    summary = train(tmp_path, "shadow=step", "steps=1", "fault=backward_shrink")
    assert (summary.shadow.verdict, "the device is gone" in summary.error) == ("fail", True)
    assert ("in lose_the_device" in capsys.readouterr().err) == is_asked

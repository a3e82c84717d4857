"""Short runs with each kind of fault. benchmarks/detection.py does the same at length."""

import json
import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness import TEXT, column, launch_each, train
from tests.support.faults import PLUGIN_TRUTH, TRUTH, cause, in_bf16
from vktrain.engine.ddp import DdpEngine
from vktrain.errors import VktrainError
from vktrain.faults.injection import FAULTS
from vktrain.faults.kernels import tamper
from vktrain.model.decoder import Block
from vktrain.optim.protocol import Optimizer, Update
from vktrain_cpu import CpuOps

WATCHED = ["shadow=step", "steps=3", "precision=bf16"]
ON_ONE_RANK = [name for name, fault in FAULTS.items() if not {"ranks", "compile"} & set(fault.needs)]


def test_the_benchmark_knows_every_fault():
    assert set(TRUTH) == set(FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ON_ONE_RANK)
def test_a_fault_is_caught_within_three_steps_and_its_cause_leads(tmp_path, fault):
    summary = train(tmp_path, *WATCHED, *in_bf16(fault))
    assert (summary.shadow.verdict, summary.fault) == ("fail", fault)
    assert summary.status == "finished" or summary.diverged_at, summary.error
    assert cause(summary).startswith(TRUTH[fault])


@pytest.mark.slow
def test_a_fault_in_compiled_code_alone_points_at_the_compiler(tmp_path):
    first = train(tmp_path, *WATCHED, "fault=compiled_stale_grad").shadow.findings[0]
    assert (first.check, first.direction) == ("block", "backward")
    assert "d[ffn_norm]" in first.message
    assert "No single op is wrong" in first.message
    assert "the compiler" in first.message


AMONG_RANKS = [
    ("fault=bf16_reduce", "reduce", 0),
    ("fault=detached_optimizer:rank=0", "update", 0),
    ("backend=one_rank", "op", 1),
]


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    cases = {setting: [*WATCHED, setting] for setting, _, _ in AMONG_RANKS}
    return launch_each(tmp_path_factory.mktemp("ranks"), cases, ranks=3)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "check", "rank"), AMONG_RANKS)
def test_a_fault_among_three_ranks_is_placed(on_three_ranks, setting, check, rank):
    findings = on_three_ranks[setting]["shadow"]["findings"]
    assert (findings[0]["check"], findings[0]["rank"]) == (check, rank)
    assert [f["rank"] for f in findings if f["check"] == "replicas"] == ([0] if check == "update" else [])
    assert ("on rank" in findings[0]["message"]) == (check == "reduce")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "precision", "expected"),
    [
        ("weak", "fp16", "op linear backward"),
        ("weak_queries", "bf16", "op attention backward"),
        ("last_row", "bf16", "op swiglu forward"),
        ("reversed_rope", "bf16", "op rope forward"),
        ("half_precision_logprobs", "bf16", "op token_logprobs forward"),
        ("leaky", "bf16", "op embedding backward"),
        ("tf32_undeclared", "fp32", "op linear forward"),
        ("nan_gradient", "bf16", "op swiglu backward"),
    ],
)
def test_a_strangers_faulty_plugin_is_caught_by_kind(tmp_path, backend, precision, expected):
    assert cause(train(tmp_path, *WATCHED, f"backend={backend}", f"precision={precision}")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "step", "words"),
    [
        ("stale_weights_backward", 2, ["It was right at step 1."]),
        ("dy_overwritten", 1, ["linear backward in layers.", ".out wrote to its incoming gradient"]),
        ("last_column_low", 1, ["The call had x 8 x 32 x ", " in BF16, weight ", "lies in the last column"]),
    ],
)
def test_a_finding_says_where(tmp_path, backend, step, words):
    needs, _, truth = PLUGIN_TRUTH[backend]
    summary = train(tmp_path, *WATCHED, f"backend={backend}", needs)
    first = summary.shadow.findings[0]
    assert (cause(summary), first.step) == (truth, step)
    assert [part for part in words if part not in first.message] == []


@pytest.mark.slow
def test_the_first_document_boundary_gets_a_replay(tmp_path):
    documents = [json.dumps({"text": TEXT.read_text()[at : at + 6000]}) for at in range(0, 90_000, 6000)]
    (tmp_path / "few.jsonl").write_text("\n".join(documents))
    settings = [f"data.train={tmp_path / 'few.jsonl'}", "model.mask_documents=true", "batch_size=4", "steps=200"]
    train(tmp_path / "right", *settings, "stop_at=100")
    wrong = train(tmp_path / "wrong", *settings, "backend=packed_mask_ignored", "shadow=step", "shadow.on_fail=stop")
    losses = zip(column(tmp_path / "right", "loss"), column(tmp_path / "wrong", "loss"), strict=False)
    boundary = next(step for step, (one, other) in enumerate(losses, 1) if abs(one - other) > 1e-5)
    assert boundary > 2
    assert (cause(wrong), wrong.shadow.findings[0].step) == ("op attention forward", boundary)


@pytest.mark.slow
def test_the_last_sweep_seeks_out_a_rare_document_boundary(tmp_path, monkeypatch, updates):
    documents = [json.dumps({"text": TEXT.read_text()[at : at + 300]}) for at in range(0, 90_000, 300)]
    (tmp_path / "few.jsonl").write_text("\n".join(documents))
    attention = CpuOps.attention
    monkeypatch.setattr(
        CpuOps, "attention", lambda self, q, k, v, ids=None: attention(self, q, k, v, ids if len(updates) < 7 else None)
    )
    settings = [f"data.train={tmp_path / 'few.jsonl'}", "model.mask_documents=true", "batch_size=16", "steps=8"]
    summary = train(tmp_path / "run", *settings, "shadow=step")
    assert (cause(summary), summary.shadow.findings[0].step) == ("op attention forward", 8)


@pytest.mark.slow
def test_a_pass_that_one_step_loses_is_found_on_one_rank(tmp_path, monkeypatch, updates):
    run_pass = DdpEngine._pass

    def forgetting(engine, micro, is_last):
        if is_last and len(updates) == 4:
            engine.model.layers.zero_grad()
        return run_pass(engine, micro, is_last)

    monkeypatch.setattr(DdpEngine, "_pass", forgetting)
    first = train(tmp_path, *WATCHED, "steps=10", "micro_batch_size=2").shadow.findings[0]
    assert (first.check, first.step) == ("invariants", 5)
    assert "the sum over passes" in first.message


@pytest.mark.slow
def test_a_late_fault_in_one_layer_is_found_and_placed(tmp_path):
    summary = train(tmp_path, *WATCHED, "steps=30", "shadow.every=5", "fault=truncating_matmul:layer=1:step=18")
    first = summary.shadow.findings[0]
    assert (first.op, first.where) == ("linear", "layers.1")
    assert first.last_right_step < 18 <= first.step <= 20
    assert "Also seen" not in first.message


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["backward_clip", "attention_dq_zero", "backward_shrink"])
def test_a_late_fault_in_a_backward_pass_needs_no_spot_check(tmp_path, fault):
    summary = train(tmp_path, *WATCHED, "steps=20", f"fault={fault}:layer=0:step=4")
    assert cause(summary) == TRUTH[fault]
    assert summary.shadow.findings[0].step < 10


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["attention_unscaled", "truncating_matmul"])
def test_a_fault_that_begins_at_the_last_step_is_found(tmp_path, fault):
    summary = train(tmp_path, *WATCHED, "steps=7", f"fault={fault}:layer=1:step=7")
    assert (cause(summary), summary.shadow.findings[0].where) == (TRUTH[fault], "layers.1")


@pytest.fixture
def updates():
    """Has an entry for each update so far."""
    done = []
    with register_optimizer_step_post_hook(lambda *_: done.append(1)):
        yield done


@pytest.mark.slow
def test_a_late_fault_between_blocks_is_found(tmp_path, monkeypatch, updates):
    call = Block.__call__

    def cutting(block, x, *rest):
        is_cut = len(updates) > 3 and block.spec.name == "layers.1" and x.requires_grad
        return call(block, tamper(x, torch.zeros_like) if is_cut else x, *rest)

    monkeypatch.setattr(Block, "__call__", cutting)
    assert cause(train(tmp_path, *WATCHED, "steps=8")) == "step backward"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rate", "skipped"])
def test_a_late_fault_in_the_update_is_found(tmp_path, monkeypatch, updates, fault):
    step = Optimizer.step

    def faulty(self, loss, grad_norm, lr):
        if len(updates) > 3 and fault == "skipped":
            return Update(grad_norm, torch.tensor(True), self.halted)
        return step(self, loss, grad_norm, lr * (1.0005 if len(updates) > 3 else 1))

    monkeypatch.setattr(Optimizer, "step", faulty)
    assert cause(train(tmp_path, *WATCHED, "steps=8")) == "update adamw"


@pytest.mark.slow
def test_an_overflow_at_the_last_step_does_not_excuse_the_last_look(tmp_path, monkeypatch, updates):
    step = Optimizer.step

    def raising_the_scale(self, *arguments):
        update = step(self, *arguments)
        self.loss_scale = self.loss_scale * (2.0**20 if len(updates) == 5 else 1)
        return update

    monkeypatch.setattr(Optimizer, "step", raising_the_scale)
    shadow = train(tmp_path, *WATCHED, "precision=fp16", "steps=6", "fault=attention_unscaled:step=4").shadow
    assert (shadow.verdict, "overflowed" in shadow.reason) == ("inconclusive", True)


@pytest.mark.slow
def test_a_plugin_that_goes_wrong_late_is_found(tmp_path):
    first = train(tmp_path, "shadow=step", "steps=60", "backend=late").shadow.findings[0]
    assert (first.op, first.direction) == ("rms_norm", "forward")
    assert first.step > 1


@pytest.mark.slow
def test_a_checkpoint_from_before_a_fault_outlasts_the_wait_for_its_finding(tmp_path):
    settings = ["steps=40", "checkpoint.every=2", "checkpoint.keep=1"]
    shadow = train(tmp_path / "faulty", *WATCHED, *settings, "fault=attention_unscaled:layer=1:step=5").shadow
    assert shadow.findings[0].step > 10
    kept = sorted(path.name for path in (tmp_path / "faulty/checkpoints").iterdir())
    assert (kept[0], kept[-1], len(kept) <= 3) == ("step-00000002", "step-00000040", True)
    assert "step-00000002 is from before the fault" in shadow.notes[-1]
    train(tmp_path / "healthy", *WATCHED, *settings)
    assert [path.name for path in (tmp_path / "healthy/checkpoints").iterdir()] == ["step-00000040"]


@pytest.mark.slow
def test_the_first_cause_stays_first_when_the_run_diverges(tmp_path, monkeypatch, updates):
    swiglu = CpuOps.swiglu
    monkeypatch.setattr(
        CpuOps, "swiglu", lambda self, *given: swiglu(self, *given) * (1 if len(updates) < 12 else math.nan)
    )
    summary = train(tmp_path, *WATCHED, "steps=20", "fault=transposed_update")
    assert summary.diverged_at == 13
    assert cause(summary) == "update adamw"
    assert "swiglu" in {finding.op for finding in summary.shadow.findings}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("divided_twice", "needs two or more ranks"),
        ("backward_shrink:layer=9", "a layer below 2"),
        ("backward_shrink:leyer=1", "Did you mean fault.layer"),
        ("bf16_masters:layer=1", "does not sit in a layer"),
        ("truncating_cast", "needs a precision such as fp8"),
        ("backward_shrunk", "Did you mean backward_shrink"),
    ],
)
def test_a_fault_that_would_do_nothing_is_refused(tmp_path, fault, message):
    with pytest.raises(VktrainError, match=message):
        train(tmp_path, f"fault={fault}")

"""The shadow and `verify` on a mixture of experts. benchmarks/experts.py does the same at length."""

import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.harness import SMALL, train
from tests.shadow.test_capsule_script import judge_of
from tests.support.faults import cause
from vktrain.backend import Ops
from vktrain.config.recipe import load_config
from vktrain.config.schema import ModelConfig
from vktrain.distributed.world import World
from vktrain.faults.injection import FAULTS
from vktrain.faults.kernels import tamper
from vktrain.model.families import model_spec
from vktrain.model.routing import Router
from vktrain.numerics.call import Call
from vktrain.numerics.call_site import CallSite, replay_trusted
from vktrain.numerics.contract import load_contract
from vktrain.numerics.routing import best_experts
from vktrain.shadow.native.model import StepCheck
from vktrain.shadow.native.observer import ShadowObserver
from vktrain.verify import verification
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain_cpu import CpuBackend, CpuOps

pytestmark = pytest.mark.slow

WATCHED = ["shadow=step", "steps=2", "model.layers=1", "batch_size=2", "precision=bf16", "model.experts=8"]
MANY = ["model.experts=64", "model.expert_ffn=64", "seq_len=16"]


@pytest.mark.parametrize(
    ("picks", "is_right"), [([1, 3], True), ([2, 1], True), ([1, 1], False), ([2, 3], False), ([1, 4], False)]
)
def test_a_tie_may_go_either_way_and_nothing_else(picks, is_right):
    given = torch.tensor([picks]).float()
    assert torch.equal(best_experts(torch.tensor([[0.0, 2, 1, 1]]), 2, {"out": given})["out"], given) == is_right


def test_an_old_plugins_linear_computes_the_experts_and_its_fault_is_placed(tmp_path):
    assert cause(train(tmp_path, *WATCHED, "model.expert_ffn=200", "backend=in_experts")) == "op linear backward"


def test_routing_that_is_wrong_only_in_the_evaluation_is_a_finding(tmp_path, monkeypatch):
    top_k = CpuOps.top_k
    monkeypatch.setattr(CpuOps, "top_k", lambda self, x, k: top_k(self, -x if is_evaluating else x, k))
    is_evaluating, on_evaluation = [], ShadowObserver.on_evaluation
    monkeypatch.setattr(
        ShadowObserver, "on_evaluation", lambda *given: is_evaluating.append(1) or on_evaluation(*given)
    )
    summary = train(tmp_path, *WATCHED)
    assert (summary.status, cause(summary)) == ("finished", "evaluation forward")


def verify_accuracy(monkeypatch, *settings):
    for name in ("check_op_invariance", "check_model_invariance", "check_op_accuracy"):
        monkeypatch.setattr(verification, name, lambda *arguments, **keywords: None)
    return verification.verify_backend(load_config([*SMALL, *settings]), World())


def reversing_the_router(monkeypatch, is_wrong):
    linear = CpuOps.linear

    def reversing(self, x, weight):
        y = linear(self, x, weight)
        return y.flip(-1) if len(weight) == 8 and not torch.is_grad_enabled() and is_wrong(x) else y

    monkeypatch.setattr(CpuOps, "linear", reversing)


def test_a_router_that_is_wrong_only_with_gradients_off_is_a_finding(tmp_path, monkeypatch):
    reversing_the_router(monkeypatch, lambda x: True)
    (finding,) = train(tmp_path, *WATCHED, "model.experts_per_token=1").shadow.findings
    assert (finding.check, finding.where) == ("evaluation", "layers.0")


@pytest.mark.parametrize(
    ("kernel", "row"), [("router", ("model", "decode")), ("expert", ("grouped_linear", "edge_cases"))]
)
def test_verify_fails_a_kernel_that_only_inference_uses(tmp_path, monkeypatch, kernel, row):
    grouped = CpuOps.grouped_linear

    def skipping_an_expert(self, x, weight, ends):
        y = grouped(self, x, weight, ends)
        return y if torch.is_grad_enabled() else y * (torch.arange(len(y)) < ends[-2])[:, None]

    if kernel == "router":
        reversing_the_router(monkeypatch, lambda x: x.shape[1] == 1)
    else:
        monkeypatch.setattr(CpuOps, "grouped_linear", skipping_an_expert)
    result = verify_accuracy(monkeypatch, *WATCHED[1:], f"out={tmp_path}")
    assert row in {(row.op, row.cell) for row in result.rows if row.status == "fail" and row.gates}


@pytest.mark.parametrize(("factor", "says"), [(0, "100% too small"), (1.25, "25% too large")])
def test_a_compiled_layers_balancing_gradient_is_judged_though_it_is_within_rounding(
    tmp_path, monkeypatch, factor, says
):
    class Miscompiled(CpuOps):
        def router_softmax(self, logits, balancing):
            return super().router_softmax(logits, balancing * factor)

    def compile_wrongly(self, block):
        return lambda ctx, *arguments: block(replace(ctx, ops=Miscompiled()), *arguments)

    monkeypatch.setattr(CpuBackend, "compile", compile_wrongly)
    monkeypatch.setattr(CpuBackend, "why_no_compiler", lambda self: None)
    settings = [*WATCHED[1:], "compile=true", "model.balancing_weight=1e-5"]
    (finding,) = train(tmp_path / "run", "shadow=step", *settings).shadow.findings
    assert re.match(f"for the balancing loss alone, .*drouter.* {says}.*Look at the compiler", finding.message)
    assert replay_capsule(tmp_path / "run" / finding.capsule, ReplayConfig()).verdict == "fail"
    if not factor:
        result = verify_accuracy(monkeypatch, *settings, f"out={tmp_path / 'verify'}")
        assert (result.verdict, says in result.reason) == ("fail", True)


def test_one_experts_lost_gradient_is_seen_by_the_invariants(tmp_path, monkeypatch):
    grouped, steps = CpuOps.grouped_linear, []

    def losing(self, x, weight, ends):
        steps.append(weight.shape[1] == 64)
        is_struck = steps[-1] and sum(steps) > 6
        return grouped(
            self, x, tamper(weight, lambda g: g * (torch.arange(8) != 5)[:, None, None]) if is_struck else weight, ends
        )

    monkeypatch.setattr(CpuOps, "grouped_linear", losing)
    shadow = train(tmp_path, *WATCHED, "steps=30", "shadow.on_fail=stop").shadow
    assert (shadow.findings[0].op, shadow.depths.called_replays > 0, shadow.depths.steps < 10) == (
        "grouped_linear",
        True,
        True,
    )


def test_a_late_fault_in_an_expert_that_gets_no_token_is_found_and_named(tmp_path, monkeypatch):
    grouped, factors = CpuOps.grouped_linear, torch.ones(64, 1, 1)

    def start_late(observer, step):
        factors[22] = 0.99 if step.number > 2 else 1
        before_step(observer, step)

    before_step = ShadowObserver.before_step
    monkeypatch.setattr(ShadowObserver, "before_step", start_late)
    monkeypatch.setattr(
        CpuOps,
        "grouped_linear",
        lambda self, x, weight, ends: grouped(self, x, tamper(weight, lambda g: (g * factors).to(g.dtype)), ends),
    )
    summary = train(tmp_path, *WATCHED, *MANY, "steps=3")
    assert summary.expert_load["layers.0"][22] == 0
    assert re.match(
        r"for expert 22, .*dweight.* (1|0.9\d)% too small.* in expert 22 of 64", summary.shadow.findings[0].message
    )


@pytest.mark.parametrize(("fault", "says"), [(None, ""), ("rare", "expert 1, which has 1 token,"), ("idle", "be zero")])
def test_one_experts_small_gradient_is_judged_by_its_own_size(fault, says):
    generator, sizes = torch.Generator().manual_seed(0), [0, 1, *[100] * 30]
    x, dy = (torch.randn(3001, 64, generator=generator).bfloat16() for _ in range(2))
    inputs = {"x": x, "weight": torch.ones(32, 64, 64).bfloat16(), "ends": torch.tensor(sizes).cumsum(0).int()}
    dweight = torch.stack([a.double().T @ b.double() for a, b in zip(dy.split(sizes), x.split(sizes), strict=True)])
    dweight[1] *= 0.99 if fault == "rare" else 1
    dweight[0] += 1e-4 if fault == "idle" else 0
    call = Call(inputs, ("weight",), {}, {"out": dy}, {"weight": dweight.bfloat16()})
    site = CallSite(ModelConfig(experts=32), "bf16", "layers.0", "grouped_linear")
    (seen,) = replay_trusted(site, call, lambda op, dtype: None).observations()
    assert (load_contract().score(seen) > 2, says in seen.says) == (bool(fault), True)
    assert seen.terms == {None: 100, "rare": 1, "idle": 0}[fault]


def test_a_layers_sums_are_as_long_as_one_experts():
    model = load_config(["qwen3_30b_a3b"]).model
    weights = {key: torch.empty(w.shape, device="meta") for key, w in model_spec(model).layers[0].weights.items()}
    call = Call({"x": torch.empty(1, 8, 2048)} | weights, ())
    # qkv, out, the router, and an expert's gate, up and down.
    assert CallSite(model, "bf16", "layers.0").terms(call, "x") == 5120 + 2048 + 128 + 768 + 768 + 2048


def test_the_wirings_sample_has_a_row_of_every_matrix_of_every_expert():
    spec = model_spec(load_config(["qwen3_30b_a3b", "model.layers=1"]).model)
    context = Mock(**{"engine.model.spec": spec, "backend.device": "cpu", "config.recipe": None})
    due = Mock(number=5, micro_batch=0, **{"step.micro_batches": [Mock(ids_BT=torch.zeros(1, dtype=torch.long))]})
    rows = StepCheck(context)._choose_rows(due)["layers.0.experts_gate_up"]
    assert (rows // 768).tolist() == list(range(2 * 128))


def test_a_chip_whose_sort_is_wrong_does_not_grade_itself(tmp_path, monkeypatch):
    argsort = torch.Tensor.argsort
    monkeypatch.setattr(torch.Tensor, "argsort", lambda *given, **how: argsort(*given, **how).roll(1))
    assert cause(train(tmp_path, *WATCHED, "steps=1")).startswith("block")


@pytest.mark.parametrize(
    ("mishap", "settings"),
    [
        ("repeated", []),
        ("passed over", []),
        ("missorted", []),
        # Every gate is 1, so the router's gradient is rounding noise.
        ("passed over", ["model.experts_per_token=1", "model.balancing_weight=0"]),
    ],
)
def test_a_token_that_goes_astray_once_is_found_at_its_step(tmp_path, monkeypatch, mishap, settings):
    top_k, sort, steps = Ops.top_k, Router.sort, []

    def picking(self, scores, k):
        picks = top_k(self, scores, k).clone()
        if steps == [4] and mishap != "missorted":
            picks[0, 0, 0] = picks[0, 0, 1] if mishap == "repeated" else scores[0, 0].topk(k + 1).indices[-1]
        return picks

    def sorting(self, experts, count):
        return sort(self, experts.roll(1, 1) if steps == [4] and mishap == "missorted" else experts, count)

    def counting(observer, step):
        steps[:] = [step.number]
        before_step(observer, step)

    before_step = ShadowObserver.before_step
    monkeypatch.setattr(ShadowObserver, "before_step", counting)
    monkeypatch.setattr(Ops, "top_k", picking)
    monkeypatch.setattr(Router, "sort", sorting)
    first = train(tmp_path, *WATCHED, "steps=6", *settings).shadow.findings[0]
    assert (first.step, first.check, "wrong expert in layers.0" in first.message) == (4, "invariants", True)


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        ("wrong_expert", "top_k"),
        ("balancing_gradient_lost", "router_softmax"),
        ("uninitialized_rows", "grouped_linear"),
    ],
)
def test_a_capsule_of_each_op_replays_with_vktrain_and_without(tmp_path, fault, op):
    capsule = tmp_path / train(tmp_path, *WATCHED, "steps=1", f"fault={fault}").shadow.findings[0].capsule
    again = replay_capsule(capsule, ReplayConfig(), tmp_path / "synthetic")
    assert (again.verdict, replay_capsule(capsule, ReplayConfig("cpu")).verdict) == ("fail", "pass")
    with judge_of(capsule) as script:
        assert [script.judge(getattr(ops(), op)).verdict for ops in (Ops, FAULTS[fault].ops)] == ["pass", "fail"]


def test_a_capsule_of_a_layer_replays_with_its_routing(tmp_path):
    capsule = tmp_path / train(tmp_path, *WATCHED, "seq_len=64", "fault=rope_bf16_angles").shadow.findings[0].capsule
    assert [replay_capsule(capsule, ReplayConfig(backend)).verdict for backend in (None, "cpu")] == ["fail", "pass"]
    with judge_of(capsule) as script:
        assert script.judge(script.expert_layer).verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "wrong"), [("null", set()), ("uninitialized_rows", {"grouped_linear"}), ("wrong_expert", {"top_k"})]
)
def test_verify_fails_the_wrong_op_alone(tmp_path, monkeypatch, fault, wrong):
    for name in ("check_op_invariance", "check_model_invariance", "check_op_accuracy") * bool(wrong):
        monkeypatch.setattr(verification, name, lambda *arguments, **keywords: None)
    narrow = ["model.layers=1", "model.width=32", "model.heads=2", "model.experts=6", "precision=bf16", "batch_size=2"]
    result = verification.verify_backend(load_config([*SMALL, *narrow, f"fault={fault}", f"out={tmp_path}"]), World())
    assert result.verdict == ("fail" if wrong else "pass"), result.reason
    assert {row.op for row in result.rows if row.status == "fail" and row.gates} - {"model"} == wrong

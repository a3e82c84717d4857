"""The shadow and `verify` on a mixture of experts. benchmarks/experts.py does the same at length."""

import pytest
import torch

from tests.harness import SMALL, train
from tests.shadow.test_capsule_script import judge_of
from tests.support.faults import cause
from vktrain.backend import Ops
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.faults.injection import FAULTS
from vktrain.faults.kernels import tamper
from vktrain.numerics.routing import best_experts
from vktrain.verify import verification
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain_cpu import CpuOps

pytestmark = pytest.mark.slow

WATCHED = ["shadow=step", "steps=2", "model.layers=1", "batch_size=2", "precision=bf16", "model.experts=8"]


@pytest.mark.parametrize(
    ("picks", "is_right"), [([1, 3], True), ([2, 1], True), ([1, 1], False), ([2, 3], False), ([1, 4], False)]
)
def test_a_tie_may_go_either_way_and_nothing_else(picks, is_right):
    given = torch.tensor([picks]).float()
    assert torch.equal(best_experts(torch.tensor([[0.0, 2, 1, 1]]), 2, {"out": given})["out"], given) == is_right


def test_an_old_plugins_linear_computes_the_experts_and_its_fault_is_placed(tmp_path):
    assert cause(train(tmp_path, *WATCHED, "model.expert_ffn=200", "backend=in_experts")) == "op linear backward"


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

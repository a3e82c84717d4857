"""The shadow and `verify` in the 8-bit recipes. benchmarks/low_precision.py does the same at length."""

from unittest.mock import patch

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness import SMALL, train
from tests.model.oracles import oracle
from tests.shadow.test_capsule_script import judge_of
from tests.support.faults import TRUTH, cause
from vktrain.backend import Ops
from vktrain.backend.discovery import load_backend
from vktrain.backend.quantization import cast_saturating
from vktrain.config.recipe import load_config
from vktrain.config.schema import ModelConfig
from vktrain.distributed.world import World
from vktrain.faults.injection import FAULTS
from vktrain.model.quantized import QuantizedLinear
from vktrain.numerics.call import Call
from vktrain.numerics.call_site import CallSite, replay_trusted
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judge
from vktrain.numerics.quantization import by_recipe
from vktrain.shadow.native.product_meter import ProductMeter
from vktrain.train.trainer import train_run
from vktrain.verify import verification
from vktrain.verify.replay import ReplayConfig, replay_capsule
from vktrain_emulated import EmulatedBackend

pytestmark = pytest.mark.slow

WATCHED = ["shadow=step", "steps=2", "model.layers=1", "batch_size=4", "base_precision=bf16"]


@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "mxfp8", "int8"])
def test_a_quantizer_that_divides_passes_and_both_ops_are_covered(tmp_path, recipe):
    shadow = train(tmp_path, *WATCHED, f"precision={recipe}", "backend=honest_dividing", "model.ffn=72").shadow
    assert (shadow.verdict, shadow.coverage["op"].unchecked) == ("pass", ())
    assert {"quantize", "scaled_matmul"} < set(shadow.coverage["op"].checked)


def test_hoppers_short_accumulator_passes_only_where_it_is_declared(tmp_path, monkeypatch):
    hopper = [*WATCHED, "precision=fp8", "base_precision=fp32", "backend=emulated:chip=h100", "steps=1"]
    assert train(tmp_path / "declared", *hopper).shadow.verdict == "pass"
    assert cause(train(tmp_path / "shrunk", *hopper, "fault=scaled_matmul_shrink")).startswith("op scaled_matmul")
    monkeypatch.setattr(EmulatedBackend, "formats", lambda *arguments: None)
    assert cause(train(tmp_path / "undeclared", *hopper)).startswith("op scaled_matmul")


@pytest.mark.parametrize("fault", ["attention_dq_zero", "norm_backward", "rope_bf16_angles", "bit_flip"])
def test_the_formats_error_hides_no_fault_beside_the_linears(tmp_path, fault):
    assert cause(train(tmp_path, *WATCHED, "precision=fp8", f"fault={fault}")).startswith(TRUTH[fault])


@pytest.mark.parametrize("fault", ["scaled_matmul_shrink", "truncating_cast"])
def test_a_late_fault_needs_no_spot_check(tmp_path, fault):
    summary = train(tmp_path, *WATCHED, "precision=int8", "steps=30", "shadow.on_fail=stop", f"fault={fault}:step=5")
    assert (cause(summary), summary.shadow.findings[0].step <= 7) == (TRUTH[fault], True)


def test_a_weight_that_is_stale_for_one_late_step_in_one_layer_is_found_at_that_step(tmp_path):
    fault = "fault=stale_quantized_weight:layer=2:step=5"
    summary = train(tmp_path, *WATCHED, "model.layers=4", "batch_size=1", "steps=8", "precision=fp8", fault)
    first = summary.shadow.findings[0]
    assert (cause(summary), first.step, first.where) == ("op quantize backward", 6, "layers.2")
    assert "the quantized weight that the backward pass used" in first.message
    assert (tmp_path / first.capsule).is_dir()


def test_outliers_that_ruin_int8_are_the_formats_cost_and_no_finding(tmp_path):
    model = oracle(num_hidden_layers=1, hidden_size=96, tie_word_embeddings=True)
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight *= 0.1
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[5] *= 30_000
    mlp.down_proj.weight[:, 5] /= 10
    model.model.layers[0].post_attention_layernorm.weight[[3, 77]] = 100
    model.save_pretrained(tmp_path / "model")
    settings = [*SMALL[3:], f"model.init={tmp_path / 'model'}", "data.tokenizer=bytes", f"out={tmp_path / 'run'}"]
    summary = train_run(load_config([*settings, "precision=int8", "base_precision=fp32", "shadow=step"]), World())
    assert (summary.shadow.verdict, summary.shadow.depths.highest_invariant_score > 4) == ("pass", True)
    assert "Outliers: int8 makes" in summary.shadow.notes[0]
    assert max(share for cost in summary.quantization.products for share in cost.vanished.values()) > 0.5


@pytest.mark.parametrize(("fault", "op"), [("fp8_gradient_format", "scaled_matmul"), ("truncating_cast", "quantize")])
def test_a_capsule_of_either_op_replays_with_vktrain_and_without(tmp_path, fault, op):
    summary = train(tmp_path, *WATCHED, "precision=fp8", f"fault={fault}")
    capsule = tmp_path / summary.shadow.findings[0].capsule
    again = replay_capsule(capsule, ReplayConfig(), tmp_path / "synthetic")
    assert (again.verdict, replay_capsule(capsule, ReplayConfig("honest_dividing")).verdict) == ("fail", "pass")
    with judge_of(capsule) as script:
        assert script.judge(getattr(Ops(), op)).verdict == "pass"
        assert script.judge(getattr(FAULTS[fault].ops(), op)).verdict == "fail"


def test_a_capsule_of_a_quantized_block_replays(tmp_path):
    summary = train(tmp_path, *WATCHED, "precision=mxfp8", "fault=rope_bf16_angles")
    capsule = tmp_path / summary.shadow.findings[0].capsule
    assert [replay_capsule(capsule, ReplayConfig(backend)).verdict for backend in (None, "cpu")] == ["fail", "pass"]


def test_saturating_integer_sums_are_found_in_training(tmp_path):
    assert cause(train(tmp_path, *WATCHED, "precision=int8", "backend=saturating_pairs")) == "op scaled_matmul forward"


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        ("precision=mxfp8 backend=honest_dividing", set()),
        ("precision=int8 backend=saturating_pairs", {"scaled_matmul"}),
        ("precision=fp8_rowwise fault=scales_wrong_axis", {"quantize"}),
    ],
)
def test_verify_fails_the_wrong_op_alone(tmp_path, monkeypatch, settings, wrong):
    for name in ("check_op_invariance", "check_model_invariance", "write_verify_report"):
        monkeypatch.setattr(verification, name, lambda *arguments: None)
    narrow = [
        "model.layers=1",
        "model.width=32",
        "model.heads=2",
        "model.ffn=48",
        "base_precision=bf16",
        "batch_size=2",
    ]
    result = verification.verify_backend(load_config([*SMALL, *narrow, *settings.split(), f"out={tmp_path}"]), World())
    assert result.verdict == ("fail" if wrong else "pass")
    assert {row.op for row in result.rows if row.status == "fail" and row.gates} == wrong


def test_ties_that_all_go_toward_zero_are_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "vktrain.backend.ops.cast_saturating", lambda x, numbers: cast_saturating(x * (1 - 2e-7), numbers)
    )
    assert cause(train(tmp_path, *WATCHED, "precision=mxfp8", "steps=1")) == "op quantize forward"


def test_a_quantizer_with_no_floor_gives_zeros_the_scale_zero():
    x = torch.tensor([[0.0, 0.0], [1e-14, -1e-14]])
    given = {"out": torch.tensor([[0.0, 0.0], [127, -127]]), "scales": x.amax(1, keepdim=True) / 127}
    torch.testing.assert_close(by_recipe(x, "int8", "row", given, 4e-6), given, rtol=0, atol=0)


@pytest.mark.parametrize(("op", "backend"), [("quantize", "cpu"), ("scaled_matmul", "emulated:chip=h100")])
def test_the_last_sweep_sees_a_late_fault_in_rows_that_no_spot_check_takes(tmp_path, monkeypatch, op, backend):
    def product(self, name, a, b):
        ops, steps = self._ops(), len(updates)
        if name != "dx" or steps < 3:
            return healthy(self, name, a, b)
        kernel = getattr(ops, op)

        def wrong(*arguments):
            result = kernel(*arguments)
            rows = result[1] if op == "quantize" else result
            rows[: 16 * (len(arguments[0]) == 2 * 40)] *= 0.8
            return result

        with patch.object(ops, op, wrong):
            return healthy(self, name, a, b)

    healthy, updates = QuantizedLinear.product, []
    monkeypatch.setattr(QuantizedLinear, "product", product)
    monkeypatch.setattr(ProductMeter, "watch", lambda *arguments: None)
    settings = [
        "precision=fp8_rowwise",
        "steps=4",
        "batch_size=2",
        "seq_len=40",
        "model.width=32",
        f"backend={backend}",
    ]
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        assert cause(train(tmp_path, *WATCHED, *settings)) in (f"op {op} backward", "step backward")


def test_a_step_of_one_token_passes(tmp_path):
    assert train(tmp_path, *WATCHED, "precision=int8", "batch_size=1", "seq_len=1").shadow.verdict != "fail"


def test_a_short_sum_beyond_the_estimate_gets_a_control_that_sums_short():
    """Two large terms cancel, and while the first is in the sum, the small ones lose their last bits."""
    backend, generator = load_backend("emulated:chip=h100"), torch.Generator().manual_seed(0)
    a, b = (torch.randn(64, 128, generator=generator) for _ in range(2))
    a[:, 0], a[:, -1], b[:, 0], b[:, -1] = 40, 40, 40, -40
    inputs = dict(
        zip(
            ("a", "a_scales", "b", "b_scales"),
            (t for x in (a, b) for t in Ops().quantize(x, "e4m3", "tensor")),
            strict=True,
        )
    )
    site, out = (
        CallSite(ModelConfig(), "fp32", "x", "scaled_matmul", constants={"dtype": "fp32"}),
        backend.ops().scaled_matmul(**inputs, dtype="fp32"),
    )
    assert load_contract().exceeded_by(
        *replay_trusted(site, Call(inputs, (), {"out": out}), backend.formats).observations()
    )
    judged = [Judge(backend, out.device).whole(site, Call(inputs, (), {"out": out * factor})) for factor in (1, 0.8)]
    assert [judgment.suspect is None for judgment in judged] == [True, False]

"""torchao's quantized linears in the user's model. `sharded.py` has FSDP2's float8 all-gather."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compare.folders import command
from tests.shadow.external import float8
from tests.shadow.external.float8 import WIDTH, converted, loss_of, plain
from tests.shadow.external.loops import Scaled, fit, place, same_bits
from vktrain.shadow.external import product_check

FP32 = torch.float32


def rewired(forward, recipe="tensorwise"):
    """A model whose block has this `forward`, which is also given the usual one."""
    model = converted(recipe)
    usual = float8.Block.forward
    model[0].__class__ = type("Block", (float8.Block,), {"forward": lambda self, x: forward(self, x, usual)})
    return model


def checkpointed(reentrant):
    return rewired(
        lambda block, x, usual: checkpoint(usual, block, x.clone().requires_grad_(), use_reentrant=reentrant)
    )


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(converted, {"steps": 2}, id="tensorwise"),
        pytest.param(lambda: converted("rowwise", plain(dtype=FP32)), {}, id="rowwise in fp32"),
        pytest.param(lambda: converted("rowwise_with_gw_hp"), {"reference": plain()}, id="gw_hp with a reference"),
        pytest.param(lambda: converted("rowwise", round_scales_to_power_of_2=False), {}, id="any scales by row"),
        pytest.param(lambda: converted("mxfp8"), {}, id="mxfp8"),
        pytest.param(
            lambda: converted(model=plain(dtype=FP32), emulate=True), {"autocast": torch.bfloat16}, id="autocast"
        ),
        pytest.param(lambda: converted(model=plain(40), pad_inner_dim=True), {}, id="padded"),
        pytest.param(lambda: checkpointed(False), {}, id="checkpointed"),
        pytest.param(lambda: checkpointed(True), {}, id="reentrant"),
        pytest.param(lambda: rewired(lambda block, x, usual: usual(block, usual(block, x))), {}, id="called twice"),
    ],
)
def test_healthy_linears_pass_and_train_to_the_same_bits(build, options):
    watched, alone, options = build(), build(), {"steps": 1} | options
    shadow = fit(watched, loss_of, **options)
    assert (shadow.verdict, shadow.unchecked) == ("pass", {}), shadow.reason
    fit(alone, loss_of, watch=False, **options)
    assert same_bits(watched, alone)


@pytest.mark.parametrize(
    ("recipe", "hidden", "fault", "expected", "words"),
    [
        (
            "tensorwise",
            64,
            lambda: float8.shrink(lambda a, b: b.shape == (64, WIDTH) and a.dtype == torch.float8_e4m3fn),
            ("scaled_matmul", "forward", "0.down"),
            "% too small",
        ),
        (
            "tensorwise",
            128,
            lambda: float8.shrink(lambda a, b: b.shape == (WIDTH, 128) and a.dtype == torch.float8_e5m2),
            ("scaled_matmul", "backward", "0.down"),
            "(dx)",
        ),
        ("tensorwise", 64, float8.misread_gradient, ("scaled_matmul", "backward", None), "in E5M2"),
        ("rowwise", 256, float8.narrow_accumulator, ("scaled_matmul", "forward", "0.down"), "is off by"),
        ("rowwise_with_gw_hp", 64, float8.truncating_cast, ("quantize", "forward", None), "is off by"),
        ("rowwise", WIDTH, float8.scales_on_the_wrong_axis, ("quantize", "forward", "0.down"), "weight)"),
    ],
)
def test_a_fault_is_placed_on_its_op_and_its_capsule_replays(tmp_path, recipe, hidden, fault, expected, words):
    with fault():
        shadow = fit(converted(recipe, plain(hidden)), loss_of, steps=1, out=tmp_path)
        first, (op, direction, where) = shadow.findings[0], expected
        assert (first.op, first.direction) == (op, direction)
        assert first.where in ([where] if where else ["0.up", "0.down"])
        assert words in first.message
        # Only a gross error spills over into the modules around it.
        assert {finding.op for finding in shadow.findings} == {op} or fault is float8.misread_gradient
        code, result = command("replay", tmp_path / first.capsule)
        assert (code, result["same_bits"]) == (1, True), result
    assert command("replay", tmp_path / first.capsule)[1]["verdict"] == "pass"


def test_a_stale_weight_is_named_as_such():
    model = converted()
    with float8.stale_weight(model[0].down.weight):
        shadow = fit(model, loss_of)
    assert (shadow.findings[0].step, *place(shadow)) == (2, "op", "quantize", "forward", "0.down")
    assert "is stale" in shadow.reason


@pytest.mark.parametrize("factors", [(0.99, 1.0), (1.0, 0.99)])
def test_a_slight_fault_between_quantized_linears_is_found_in_their_block(factors):
    healthy = F.silu
    with patch.object(F, "silu", lambda x: Scaled.apply(healthy(x), *factors)):
        shadow = fit(converted(), loss_of, steps=1)
    assert (shadow.findings[0].check, shadow.findings[0].where) == ("block", "0")
    assert not {"quantize", "scaled_matmul"} & {finding.op for finding in shadow.findings}


def test_hoppers_short_sums_pass_only_on_a_device_that_declares_them():
    def verdict(kernel):
        model = converted(model=nn.Sequential(nn.Sequential(nn.Linear(1024, 16, bias=False))))
        nn.init.uniform_(model[0][0].weight)
        # Behind one large term, the many small ones of the other sign are cut off, and the sum comes out too large.
        x = torch.cat((torch.full((16, 1), 100.0), -0.02 * torch.rand(16, 1023)), 1)
        with kernel():
            return fit(model, lambda model: model(x).sin().mean(), steps=1).verdict

    assert verdict(float8.hopper) == "fail"
    with patch.object(torch.cuda, "get_device_capability", lambda: (9, 0)):
        declared = product_check.declared_accumulator.__wrapped__(torch.device("cuda"), torch.float8_e4m3fn)
    with patch.object(product_check, "declared_accumulator", lambda device, dtype: declared):
        assert (verdict(float8.hopper), verdict(float8.shrink)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("kernel", "factor", "found"),
    [(nullcontext, 1, []), (float8.shrink, 1, ["scaled_matmul"]), (nullcontext, 0.5, ["Block"])],
)
def test_a_compiled_block_earns_no_pass_but_shows_a_faulty_kernel_and_a_gross_error(kernel, factor, found):
    model = converted()
    torch.compiler.reset()
    model[0].compile(backend=lambda graph, _: lambda *inputs: [out * factor for out in graph(*inputs)])
    with kernel():
        shadow = fit(model, loss_of, steps=1)
    assert (shadow.verdict, [finding.op for finding in shadow.findings[:1]]) == (
        "fail" if found else "inconclusive",
        found,
    )
    assert "compiled code hides the operands" in shadow.unchecked["0"]


def test_a_recipe_that_vktrain_does_not_know_earns_no_pass():
    from torchao.prototype.mx_formats.config import ScaleCalculationMode

    shadow = fit(converted("mxfp8", scale_calculation_mode=ScaleCalculationMode.FLOOR), loss_of, steps=1)
    assert (shadow.verdict, set(shadow.unchecked)) == (
        "inconclusive",
        {"the quantizer of 0.up", "the quantizer of 0.down"},
    )


def test_a_scaled_matmul_outside_torchaos_linears_earns_no_pass():
    class Own(nn.Module):
        def forward(self, x):
            values, one = x.detach().flatten(0, 1).to(torch.float8_e4m3fn), torch.ones(())
            return x + torch._scaled_mm(values, values[:WIDTH].T, one, one, out_dtype=x.dtype).view_as(x)

    shadow = fit(nn.Sequential(Own(), nn.Linear(WIDTH, 8)), loss_of, steps=1)
    assert (shadow.verdict, "it multiplies quantized tensors" in shadow.unchecked["0"]) == ("inconclusive", True)

"""The 8-bit recipes, against torchao and against integer arithmetic."""

import json
from collections import Counter
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quantize_.common.kernel_preference import KernelPreference

from tests.harness import column, train
from vktrain.backend import Backend, Ops, integer_matmul
from vktrain.backend.quantization import RECIPES
from vktrain.errors import VktrainError
from vktrain.model.quantized import QuantizedLinear
from vktrain.numerics.quantization import by_recipe
from vktrain_cpu import CpuOps
from vktrain_cuda import quantized as on_cuda


def operands(tokens=64, inner=96, outer=32):
    """x, weight and dy, with rows and columns of different sizes."""
    torch.manual_seed(0)
    shapes = (tokens, inner), (outer, inner), (tokens, outer)
    return [torch.randn(shape) * torch.randn(shape[0], 1).exp() * torch.randn(shape[1]).exp() for shape in shapes]


def products(linear, x, weight, dy):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = linear(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def torchao_linear(recipe, outer, inner):
    if recipe == "mxfp8":
        module = MXFP8Linear(inner, outer, bias=False, kernel_preference=KernelPreference.EMULATED)
    else:
        config = Float8LinearConfig.from_recipe_name({"fp8": "tensorwise", "fp8_rowwise": "rowwise"}[recipe])
        module = convert_to_float8_training(torch.nn.Linear(inner, outer, bias=False), config=config)
    return lambda x, weight: torch.func.functional_call(module, {"weight": weight}, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "mxfp8"])
def test_the_three_products_of_an_fp8_recipe_are_torchaos(recipe, dtype):
    x, weight, dy = (t.to(dtype) for t in operands())
    ours = products(QuantizedLinear("weight", RECIPES[recipe], Ops), x, weight, dy)
    theirs = products(torchao_linear(recipe, *weight.shape), x, weight, dy)
    for own, oracle, plain in zip(ours, theirs, products(torch.nn.functional.linear, x, weight, dy), strict=True):
        # torchao rounds some rowwise products to BF16 whatever their dtype, as CUDA's kernel does.
        own = own.bfloat16() if torch.equal(oracle, oracle.bfloat16().to(dtype)) else own
        assert torch.dist(own.float(), oracle.float()) < (1e-6 if own.itemsize == 4 else 2e-4) * oracle.norm()
        assert torch.dist(own.float(), plain.float()) > 1e-2 * plain.norm()


@pytest.mark.parametrize("has_vnni", [False, True])
def test_the_three_products_of_int8_are_those_of_integers(monkeypatch, has_vnni):
    def product(a, b):
        sides = []
        for matrix in (a, b):
            rows = [[Fraction(value) for value in row] for row in matrix.tolist()]
            steps = [max(map(abs, row)) / 127 for row in rows]
            sides.append(
                [([round(value / step) for value in row], step) for row, step in zip(rows, steps, strict=True)]
            )
        return [[float(sum(map(int.__mul__, u, v)) * s * t) for v, t in sides[1]] for u, s in sides[0]]

    monkeypatch.setattr("vktrain_cpu.ops._NATIVE", {torch.float32, *[torch.int8] * has_vnni})
    x, weight, dy = operands(19, 40, 11)
    expected = [torch.tensor(product(*pair)) for pair in ((x, weight), (dy, weight.T), (dy.T, x.T))]
    found = products(QuantizedLinear("weight", RECIPES["int8"], CpuOps), x, weight, dy)
    torch.testing.assert_close(list(found), expected, rtol=1e-6, atol=0)


def test_an_integer_sum_past_32_bits_does_not_wrap():
    largest, one = torch.full((2, 140_000), 127, dtype=torch.int8), torch.ones(2, 1)
    assert integer_matmul(largest, one, largest, one)[0, 0] == pytest.approx(140_000 * 127**2, rel=1e-6)


@given(st.sampled_from(list(RECIPES.values())), st.integers(1, 70), st.integers(-45, 30), st.booleans())
def test_the_quantizer_meets_its_recipe_at_any_width_and_size(recipe, width, exponent, has_zeros):
    x = operands(5, width)[0] * 10.0**exponent
    x[: 5 * has_zeros : 2] = 0
    values, scales = Ops().quantize(x, recipe.gradient_numbers, recipe.scaling)
    got = {"out": values.float(), "scales": scales}
    torch.testing.assert_close(got, by_recipe(x, recipe.gradient_numbers, recipe.scaling, got, 4e-6), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_is_not_quantized_away(recipe, value):
    x, weight, dy = operands()
    dy[3, 5] = value
    _, dx, dweight = products(QuantizedLinear("weight", RECIPES[recipe], CpuOps), x, weight, dy)
    assert not dx.isfinite().all()
    assert not dweight.isfinite().all()


def test_mx_scales_are_swizzled_as_torchao_does():
    exponents = torch.randint(1, 255, (200, 7), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    swizzled = on_cuda.swizzled((exponents.double() - 127).exp2().float())
    assert torch.equal(swizzled.view(torch.uint8), to_blocked(exponents).flatten())


@pytest.mark.parametrize("is_blackwell", [False, True])
@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "int8"])
@pytest.mark.parametrize("rows", [1, 19])
def test_cudas_padding_and_scales_are_right_on_the_cpus_kernels(recipe, is_blackwell, rows):
    x, weight, _ = operands(rows, 40, 11)
    a, b = (Ops().quantize(t, RECIPES[recipe].numbers, RECIPES[recipe].scaling) for t in (x, weight))
    expected = (a[0].double() * a[1]) @ (b[0].double() * b[1]).T
    found = on_cuda.scaled_matmul(*a, *b, torch.bfloat16, is_blackwell)
    torch.testing.assert_close(found, expected.bfloat16())


def test_a_weight_is_quantized_once_a_step_for_each_of_its_products(tmp_path, monkeypatch):
    shapes, quantize = Counter(), Ops.quantize
    monkeypatch.setattr(Ops, "quantize", lambda *given: shapes.update([given[1].shape]) or quantize(*given))
    passes = ["micro_batch_size=2", "activation_checkpointing=true"]
    train(tmp_path, "precision=int8", "model.layers=1", "model.ffn=80", "seq_len=24", "steps=3", *passes)
    assert (shapes[160, 64], shapes[64, 160]) == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "base"), [("fp8", "fp16"), ("int8", "bf16")])
def test_watching_recomputing_evaluating_and_resuming_change_no_bit(tmp_path, recipe, base):
    common = ["model.layers=1", "steps=4", "batch_size=2", "micro_batch_size=1"]
    chosen = [*common, f"precision={recipe}", f"base_precision={base}"]
    plain = train(tmp_path / "plain", *chosen)
    train(tmp_path / "resumed", *chosen, "shadow=step", "stop_at=2", "activation_checkpointing=true", "eval.every=1")
    resumed = train(tmp_path / "resumed", *common, "precision=auto", "shadow=step")
    assert (resumed.weights_sha256, resumed.precision) == (plain.weights_sha256, recipe)
    assert resumed.shadow.verdict == "pass"


@pytest.mark.slow
def test_compiled_layers_are_one_graph_with_the_same_products(tmp_path, monkeypatch):
    # Inductor would take a minute for the kernels, and benchmarks/low_precision.py runs it.
    monkeypatch.setattr(Backend, "compile", lambda self, f: torch.compile(f, backend="aot_eager", fullgraph=True))
    settings = ["precision=fp8", "base_precision=fp32", "steps=2", "model.ffn=64", "model.kv_heads=4", "batch_size=2"]
    train(tmp_path / "eager", *settings)
    summary = train(tmp_path / "compiled", *settings, "compile=true", "shadow=step")
    assert (summary.compiled, summary.shadow.verdict) == (True, "pass")
    assert column(tmp_path / "compiled", "loss") == pytest.approx(column(tmp_path / "eager", "loss"), abs=1e-3)


def test_the_cost_of_the_format_is_reported_for_each_product_with_no_shadow(tmp_path):
    train(tmp_path, "precision=fp8_rowwise", "steps=1")
    found = json.loads((tmp_path / "summary.json").read_text())["quantization"]
    assert (found["emulated"], len(found["products"])) == (True, 2 * 4 * 3)
    # Two operands with three mantissa bits each are 3.7% off, if they are Gaussian.
    assert all(0.02 < cost["error"] < 0.05 for cost in found["products"] if cost["product"] == "out")
    assert all(cost["vanished"].get("weight", 0) < 0.001 for cost in found["products"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("precision=fp8 backend=emulated", "has no fp8"),
        ("precision=mxfp8 backend=emulated:chip=h100", "These have: chip=b200"),
        ("precision=int8 exact=true", "shares scales among tokens"),
        ("precision=fp8 fault=backward_shrink:layer=0", "linears are not quantized"),
    ],
)
def test_a_recipe_is_refused_where_it_would_not_be_what_it_says(tmp_path, settings, message):
    with pytest.raises(VktrainError, match=message):
        train(tmp_path, *settings.split())

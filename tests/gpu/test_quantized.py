"""The GPU's 8-bit kernels, against FP64 arithmetic, `verify` and the shadow."""

import pytest
import torch

from tests.harness import train
from vktrain.backend.discovery import load_backend
from vktrain.backend.quantization import RECIPES
from vktrain.config.recipe import load_config
from vktrain.distributed.world import World
from vktrain.errors import VktrainError
from vktrain.verify.verification import verify_backend

WIDE = ["backend=cuda", "model.width=1024", "model.heads=8", "model.ffn=2816", "model.layers=2", "seq_len=512"]


@pytest.fixture(params=RECIPES)
def recipe(request):
    try:
        load_backend("cuda").quantized_kernel(request.param)
    except VktrainError as error:
        pytest.skip(str(error))
    return request.param


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 40, 11), (200, 4100, 130), (4096, 14336, 4096)])
def test_a_product_is_that_of_its_operands(recipe, dtype, rows, terms, columns):
    torch.manual_seed(0)
    ops, how = load_backend("cuda").ops(), RECIPES[recipe]
    # Scales that differ by row and by block show a wrong layout.
    x, weight = (
        torch.randn(n, terms) * torch.randn(n, 1).exp() * torch.randn(terms).mul(0.5).exp() / 16
        for n in (rows, columns)
    )
    a, b = (
        ops.quantize(x.cuda(), how.gradient_numbers, how.scaling),
        ops.quantize(weight.cuda(), how.numbers, how.scaling),
    )
    wide = [v.double() * (s if s.shape[1] == 1 else s.repeat_interleave(32, 1)[:, :terms]) for v, s in (a, b)]
    exact, found = wide[0] @ wide[1].T, ops.scaled_matmul(*a, *b, dtype).double()
    assert torch.dist(found, exact) < (3e-3 if dtype == "bf16" else 5e-4) * exact.norm()


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_verify_passes(tmp_path, recipe, compiled):
    result = verify_backend(
        load_config([*WIDE, f"precision={recipe}", f"compile={compiled}", f"out={tmp_path}"]), World()
    )
    assert result.verdict == "pass", result.reason


def test_a_healthy_run_passes_on_real_kernels_and_a_late_shrink_does_not(tmp_path, recipe):
    settings = [*WIDE, f"precision={recipe}", "shadow=step", "steps=40", "micro_batch_size=4"]
    healthy = train(tmp_path / "healthy", *settings)
    assert (healthy.shadow.verdict, healthy.quantization.emulated) == ("pass", False), healthy.shadow.reason
    faulty = train(tmp_path / "faulty", *settings, "shadow.on_fail=stop", "fault=scaled_matmul_shrink:step=9")
    assert (faulty.shadow.findings[0].op, faulty.shadow.findings[0].step <= 11) == ("scaled_matmul", True)

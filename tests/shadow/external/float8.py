"""Models with torchao's quantized linears, and faults in torchao's kernels."""

from dataclasses import replace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training, float8_linear, float8_scaling_utils
from torchao.float8 import float8_training_tensor as training_tensor

from vktrain_emulated.tensor_core import FP8_CORES, PROMOTED_AFTER

WIDTH = 32


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH, bias=False)
        nn.init.normal_(self.down.weight, std=hidden**-0.5)

    def forward(self, x):
        return x + self.down(F.silu(self.up(x)))


def plain(hidden=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(Block(hidden), nn.Linear(WIDTH, 8)).to(dtype)


def converted(recipe="tensorwise", model=None, **settings):
    """The block's linears in a recipe of torchao's. The last linear stays as it is."""
    model = model or plain()
    if recipe != "mxfp8":
        config = replace(Float8LinearConfig.from_recipe_name(recipe), **settings)
        return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "." in name)
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Linear

    for name, old in list(model.named_modules()):
        if isinstance(old, nn.Linear) and "." in name:
            new = MXFP8Linear(
                old.in_features, old.out_features, kernel_preference=KernelPreference.EMULATED, **settings
            )
            new.weight, new.bias = old.weight, old.bias
            model.set_submodule(name, new)
    return model


def loss_of(model):
    x = torch.randn(4, 16, WIDTH).to(next(model.parameters()).dtype)
    return (model(x).float() - x[..., :8].float().sin()).square().mean()


def in_scaled_mm(kernel):
    """Has `kernel(healthy, a, b, **keywords)` stand for torch's."""
    healthy = torch._scaled_mm
    return patch.object(torch, "_scaled_mm", lambda a, b, **keywords: kernel(healthy, a, b, **keywords))


def shrink(where=lambda a, b: True):
    def kernel(healthy, a, b, out_dtype, **keywords):
        return (healthy(a, b, out_dtype=torch.float32, **keywords) * (0.995 if where(a, b) else 1)).to(out_dtype)

    return in_scaled_mm(kernel)


def misread_gradient():
    return in_scaled_mm(lambda healthy, a, b, **keywords: healthy(a.view(torch.float8_e4m3fn), b, **keywords))


def summed(in_parts):
    def kernel(healthy, a, b, scale_a, scale_b, out_dtype, use_fast_accum, **_):
        return (in_parts(a, b, use_fast_accum).float() * scale_a * scale_b).to(out_dtype)

    return in_scaled_mm(kernel)


def narrow_accumulator():
    def in_bf16(a, b, _):
        return sum((x @ y).bfloat16() for x, y in zip(a.float().split(4, 1), b.float().split(4), strict=True))

    return summed(in_bf16)


def hopper():
    """An H100's FP8 tensor core, whose short sum goes into FP32 now and then, unless accumulation is to be fast."""

    def on_the_core(a, b, is_fast):
        size = len(b) if is_fast else PROMOTED_AFTER
        return sum(FP8_CORES["h100"].matmul(x, y) for x, y in zip(a.split(size, 1), b.split(size), strict=True))

    return summed(on_the_core)


def truncating_cast():
    def cast(x, dtype):
        kept_bits = -1 << (20 if dtype == torch.float8_e4m3fn else 21)
        return (x.view(torch.int32) & kept_bits).view(torch.float32).to(dtype)

    return patch.object(training_tensor, "to_fp8_saturated", cast)


def scales_on_the_wrong_axis():
    """A square matrix gets its columns' scales for its rows, and the other way round."""
    healthy = float8_scaling_utils.tensor_to_scale

    def faulty(x, *rest):
        return healthy(x.T if x.shape == (WIDTH, WIDTH) else x, *rest)

    return patch.object(float8_scaling_utils, "tensor_to_scale", faulty)


def stale_weight(weight):
    """The weight is quantized once, and never again."""
    healthy, kept = float8_linear.hp_tensor_to_float8_dynamic, []

    def faulty(x, *rest, **keywords):
        if x.data_ptr() != weight.data_ptr():
            return healthy(x, *rest, **keywords)
        kept.append(healthy(x, *rest, **keywords))
        return kept[0]

    return patch.object(float8_linear, "hp_tensor_to_float8_dynamic", faulty)

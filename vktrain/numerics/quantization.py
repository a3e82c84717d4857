"""The references of a quantized linear: its recipe, its product, and its part in the replay of a block.

Rounding to 8 bits is chaotic: a change far below BF16's rounding moves some values by a whole step of 6% or more. So
no reference quantizes for itself and then goes on. The quantizer is held to its recipe, and the product to the operands
that it really had. A block is replayed with plain linears, to which the recorded errors of the real ones are added.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.numerics.call import Tensors

# Written a second time, so that the reference inherits no fault of the kernel's constants: the largest value, the
# mantissa bits, and the step between the smallest values.
_GRIDS = {"e4m3": (448.0, 3, 2.0**-9), "e5m2": (57344.0, 2, 2.0**-16), "int8": (127.0, 7, 1.0)}
_BLOCK, _LEAST_AMAX = 32, 1e-12
# Below this, a block is as good as zero, and any scale will do.
_NEGLIGIBLE = 1e-30
_SAMPLED_ROWS = 64


def by_recipe(x: Tensor, numbers: str, scaling: str, given: Mapping[str, Tensor], tie: float = 0.0) -> Tensors:
    """The values ("out") and scales that the recipe prescribes. Within `tie` of a tie, it decides as in `given`."""
    x, (largest, bits, least_step) = x.to(torch.promote_types(x.dtype, torch.float32)), _GRIDS[numbers]
    if scaling == "mx":
        padded = torch.cat((x, x.new_zeros(len(x), -x.shape[1] % _BLOCK)), 1)
        amax = padded.abs().view(len(x), -1, _BLOCK).amax(2)
    else:
        amax = x.abs().amax().view(1, 1) if scaling.startswith("tensor") else x.abs().amax(1, keepdim=True)
    scales = amax.clamp(min=_NEGLIGIBLE if scaling == "mx" else _LEAST_AMAX) / largest
    low, high = scales * (1 - tie), scales * (1 + tie)
    if is_power := scaling.endswith(("pow2", "mx")):
        scales, low, high = (1 / _power_below(1 / t) for t in (scales, low, high))
    used = scales
    if "scales" in given and given["scales"].shape == scales.shape:
        used = given["scales"].to(scales)
        is_near = (used == low) | (used == high) if is_power else (low <= used) & (used <= high)
        # A kernel may have a lower floor under its scales, or none.
        is_near |= (amax < _LEAST_AMAX) & (amax / largest * (1 - tie) <= used) & (used <= high)
        scales = torch.where(is_near | ((amax < _NEGLIGIBLE) & (used >= 0)), used, scales)
    scaled = torch.where(x == 0, 0, x / _by_element(used, x)).clamp_(-largest, largest)
    # Dividing by a power of two is exact. One BF16 value in 16 is then a tie, and a bias in those is a slope of 0.6%.
    tie = 0.0 if is_power else tie
    steps = _power_below(scaled.abs()).mul_(2.0**-bits).clamp_(min=least_step)
    low, high = ((scaled * (1 + side) / steps).round_().mul_(steps) for side in (-tie, tie))
    if "out" in given and given["out"].shape == x.shape:
        low = torch.where(given["out"] == high, high, low)
    return {"out": low.float(), "scales": scales.float()}


def exact_product(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """a @ b.T of quantized matrices, in the dtype of the scales."""
    a, b = a.to(a_scales.dtype), b.to(b_scales.dtype)
    if a_scales.shape[1] == b_scales.shape[1] == 1:
        return matmul(a, b) * a_scales * b_scales.T
    return matmul(dequantized(a, a_scales), dequantized(b, b_scales))


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    return values * _by_element(scales, values)


def coherence(a: Tensor, b: Tensor, terms: int) -> float:
    """How far the sums of `terms` products in a @ b.T fall short of cancelling: 1 if all have one sign."""
    samples = (t[:: len(t) // _SAMPLED_ROWS | 1].float() for t in (a, b))
    a_CMK, b_CNK = (F.pad(t, (0, -t.shape[1] % terms)).unflatten(1, (-1, terms)).transpose(0, 1) for t in samples)
    return float(((a_CMK @ b_CNK.mT).norm() / (a_CMK.abs() @ b_CNK.abs().mT).norm()).nan_to_num(1))


def scales_of(scales: Tensor, rows: slice) -> Tensor:
    """The scales of some rows of a quantized matrix."""
    return scales if len(scales) == 1 else scales[rows]


def error_names(key: str) -> tuple[str, str]:
    """The inputs of a block's call that hold the errors of this weight's linear: in its result, and in dx."""
    return f"{key}.error", f"{key}.dx_error"


def replayed_linears(keys: Iterable[str], inputs: Mapping[str, Tensor]) -> dict[str, Callable[..., Tensor]]:
    """For `ComputeContext.linears`: the linears whose errors are among these inputs."""
    found = {key: [inputs.get(name) for name in error_names(key)] for key in keys}
    return {key: partial(with_errors, errors[0], errors[1]) for key, errors in found.items() if errors[0] is not None}


def with_errors(error: Any, dx_error: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """A plain linear, with these errors added to its result and to dx."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if dx_error is not None:
        wide = add_to_gradient(wide, dx_error)
    return (wide @ weight.to(wide.dtype).T + error.to(x.device)).to(x.dtype)


def add_to_gradient(x: Tensor, term: Tensor) -> Tensor:
    """`x`, whose gradient gets `term` added."""
    return _AddToGradient.apply(x, term)


class _AddToGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor) -> Tensor:
        ctx.term = term
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + ctx.term.to(gradient.device), None


def _power_below(positive: Tensor) -> Tensor:
    """The largest power of two that is no larger: what is left of a number when its mantissa is cleared."""
    integers, exponent = (torch.int64, 0x7FF << 52) if positive.itemsize == 8 else (torch.int32, 0xFF << 23)
    return (positive.view(integers) & exponent).view(positive.dtype)


def _by_element(scales: Tensor, matrix: Tensor) -> Tensor:
    return scales if scales.shape[1] == 1 else scales.repeat_interleave(_BLOCK, 1)[:, : matrix.shape[1]]

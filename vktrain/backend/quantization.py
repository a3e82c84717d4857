"""The 8-bit formats, and how a matrix is scaled into them.

A quantized matrix is `values` and FP32 `scales`, and stands for their product. A scale covers the whole matrix (1 x 1),
a row (M x 1), or a block of 32 columns of a row (M x ceil(K / 32)). Rows run along the sum of the matmul that follows.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Numbers = Literal["e4m3", "e5m2", "int8"]
#: What one scale covers. The scales of the last two are rounded up to a power of two.
Scaling = Literal["tensor", "row", "row_pow2", "mx"]

MX_BLOCK = 32
QUANTIZED_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
QUANTIZED_MAX = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0}
# A scale is taken from a magnitude of at least this. MX scales go down to FP32's smallest normal number.
_LEAST_AMAX = {"tensor": 1e-12, "row": 1e-12, "row_pow2": 1e-12, "mx": 448 * 2.0**-126}
# No int32 sum of this many products of int8 values overflows.
_INT32_TERMS = 1 << 17


@dataclass(frozen=True)
class Recipe:
    """How the operands of a linear's three products are quantized."""

    scaling: Scaling
    #: The format of inputs and weights, and that of gradients.
    numbers: Numbers
    gradient_numbers: Numbers


RECIPES = {
    "fp8": Recipe("tensor", "e4m3", "e5m2"),
    "fp8_rowwise": Recipe("row_pow2", "e4m3", "e4m3"),
    "mxfp8": Recipe("mx", "e4m3", "e4m3"),
    "int8": Recipe("row", "int8", "int8"),
}


def numbers_of(recipe: str | None) -> tuple[str, ...]:
    """The formats that a recipe uses."""
    return (RECIPES[recipe].numbers, RECIPES[recipe].gradient_numbers) if recipe else ()


def scales_for(x_MK: Tensor, numbers: Numbers, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The scales that take the largest magnitudes to the format's, and the factors that undo them."""
    if scaling == "mx":
        amax = F.pad(x_MK.abs(), (0, -x_MK.shape[1] % MX_BLOCK)).unflatten(1, (-1, MX_BLOCK)).amax(2)
    else:
        amax = x_MK.abs().amax((0, 1) if scaling == "tensor" else 1, keepdim=True)
    amax = amax.float().clamp(min=_LEAST_AMAX[scaling])
    largest = torch.full_like(amax, QUANTIZED_MAX[numbers])
    if scaling in ("tensor", "row"):
        factors = largest / amax
        return factors.reciprocal(), factors
    # Any mantissa bit carries into the exponent.
    powers = (((amax / largest).view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    scales = torch.where(amax.isfinite(), powers, amax)
    return scales, scales.reciprocal()


def spread(scales: Tensor, columns: int) -> Tensor:
    """The scales, in a shape that broadcasts over their matrix."""
    if scales.shape[1] == 1:
        return scales
    return scales[:, :, None].expand(-1, -1, MX_BLOCK).flatten(1)[:, :columns]


def cast_saturating(scaled_MK: Tensor, numbers: Numbers) -> Tensor:
    """The nearest values of the format, row by row in memory."""
    clamped = scaled_MK.clamp(-QUANTIZED_MAX[numbers], QUANTIZED_MAX[numbers])
    return (clamped.round() if numbers == "int8" else clamped).to(QUANTIZED_DTYPES[numbers]).contiguous()


def dequantize(values_MK: Tensor, scales: Tensor) -> Tensor:
    return values_MK.to(scales.dtype) * spread(scales, values_MK.shape[1])


def integer_matmul(a_MK: Tensor, a_scales: Tensor, b_NK: Tensor, b_scales: Tensor) -> Tensor:
    """`Ops.scaled_matmul` of int8 values by torch's integer kernel, in FP32."""
    parts = zip(a_MK.split(_INT32_TERMS, 1), b_NK.split(_INT32_TERMS, 1), strict=True)
    first, *rest = (torch._int_mm(a.contiguous(), b.contiguous().T) for a, b in parts)
    return sum((part.float() for part in rest), first.float()).mul_(a_scales).mul_(b_scales.T)

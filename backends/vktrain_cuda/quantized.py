"""8-bit matmuls on NVIDIA's tensor cores, with the padding and the layouts that cuBLAS and CUTLASS need."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.backend import integer_matmul

# Sizes are padded to this. FP8 needs 16, MX whole blocks of 32, and the integer kernel more than 16 rows.
_MULTIPLE = 32


def scaled_matmul(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype, has_fast_rowwise: bool
) -> Tensor:
    """`Ops.scaled_matmul`. It never asks for fast accumulation, with which Hopper would sum all terms in 13 bits."""
    rows, columns = len(a), len(b)
    a, b = (_padded(t.view(torch.uint8), _MULTIPLE, _MULTIPLE).view(t.dtype) for t in (a, b))
    if a_scales.shape[1] > 1:
        return torch._scaled_mm(a, b.T, swizzled(a_scales), swizzled(b_scales), out_dtype=dtype)[:rows, :columns]
    if a.dtype != torch.int8 and a_scales.numel() == b_scales.numel() == 1:
        return torch._scaled_mm(a, b.T, a_scales.view(()), b_scales.view(()), out_dtype=dtype)[:rows, :columns]
    a_scales, b_scales = _padded(a_scales, _MULTIPLE, 1), _padded(b_scales, _MULTIPLE, 1)
    if a.dtype == torch.int8:
        return integer_matmul(a, a_scales, b, b_scales).to(dtype)[:rows, :columns]
    if has_fast_rowwise and dtype == torch.bfloat16:
        return torch._scaled_mm(a, b.T, a_scales, b_scales.view(1, -1), out_dtype=dtype)[:rows, :columns]
    # The rowwise kernel gives only BF16, and before Blackwell it is slow without fast accumulation. The scales are
    # powers of two, so applying them afterwards rounds nothing again.
    one, wide = a_scales.new_ones(()), torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    return (torch._scaled_mm(a, b.T, one, one, out_dtype=wide) * a_scales * b_scales.T).to(dtype)[:rows, :columns]


def swizzled(scales_MB: Tensor) -> Tensor:
    """MX scales as E8M0 bytes in Blackwell's order.

    Tiles of 128 rows by 4 blocks follow one another along the blocks. Within a tile, the scale of row r and block c is
    byte 16 (r % 32) + 4 (r // 32) + c.
    """
    exponents_MB = _padded((scales_MB.view(torch.int32) >> 23).to(torch.uint8), 128, 4)
    tiles = exponents_MB.view(len(exponents_MB) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The matrix row by row in memory, with zeros up to multiples of these sizes."""
    padding = (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)
    return (F.pad(matrix, padding) if any(padding) else matrix).contiguous()

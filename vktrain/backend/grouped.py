"""`Ops.grouped_linear` with its backward pass, from a grouped matmul that has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Given a, b, ends and `sums_over_rows`: a @ b[e] for each group of a's rows, or else a.T @ b for each group of both's.
GroupedMatmul = Callable[[Tensor, Tensor, Tensor, bool], Tensor]

_ALIGNMENT = 16


def fits_grouped_mm(weight_EMK: Tensor) -> bool:
    """Whether this torch has `grouped_mm`, and the rows of all operands are aligned for it."""
    is_aligned = all(size * weight_EMK.itemsize % _ALIGNMENT == 0 for size in weight_EMK.shape[1:])
    return is_aligned and hasattr(torch.nn.functional, "grouped_mm")


def grouped_linear_by(x: Tensor, weight: Tensor, ends: Tensor, matmul: GroupedMatmul | None = None) -> Tensor:
    """`Ops.grouped_linear` in three calls of `matmul`, by default torch's."""
    return _GroupedLinear.apply(x.contiguous(), weight.contiguous(), ends, matmul)


# The compiler's own rule for the kernel takes only BF16, and its backward pass no gradient that is not contiguous.
@torch.library.custom_op("vktrain::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends_E: Tensor, sums_over_rows: bool) -> Tensor:
    return torch.nn.functional.grouped_mm(a.T if sums_over_rows else a, b, offs=ends_E)


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, ends_E: Tensor, sums_over_rows: bool) -> Tensor:
    return a.new_empty(*(len(ends_E), a.shape[1]) if sums_over_rows else (len(a),), b.shape[-1])


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_NK: Tensor, weight_EMK: Tensor, ends_E: Tensor, matmul: GroupedMatmul | None) -> Tensor:
        ctx.save_for_backward(x_NK, weight_EMK, ends_E)
        ctx.matmul = matmul
        return (_grouped_mm if matmul is None else matmul)(x_NK, weight_EMK.mT, ends_E, False)

    @staticmethod
    def backward(ctx: Any, dy_NM: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x_NK, weight_EMK, ends_E), dy_NM = ctx.saved_tensors, dy_NM.contiguous()
        matmul = _grouped_mm if ctx.matmul is None else ctx.matmul
        return matmul(dy_NM, weight_EMK, ends_E, False), matmul(dy_NM, x_NK, ends_E, True), None, None

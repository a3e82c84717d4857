"""A linear as three forward-only matmuls: for its output, its input's gradient and its weight's gradient.

Shapes: T tokens, K input width, N output width.
"""

from typing import Any

import torch
from torch import Tensor

from vktrain.backend import InvariantOps
from vktrain_cpu import CpuOps
from vktrain_offload.chip import TILE, Chip, as_resident
from vktrain_offload.matmul import prepare, product
from vktrain_offload.weights import WeightCache


class OffloadedLinear:
    _exact = False

    def __init__(self, chip: Chip) -> None:
        self.chip = as_resident(chip)
        self._weights = WeightCache(self.chip, self._exact)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return _OffloadedLinearFunction.apply(x, weight, self)

    def token_matmul(self, a_TK: Tensor, b_NK: Tensor) -> Tensor:
        """a @ b.T, where `b` is a weight or its transpose."""
        if not (a_TK.numel() and b_NK.numel()):
            return a_TK.new_zeros(len(a_TK), len(b_NK))
        weight_NK, tiles = self._weights.operand(b_NK), a_TK.split(TILE) if self._exact else [a_TK]
        parts = [product(self.chip, prepare(self.chip, tile, self._exact), weight_NK, a_TK.dtype) for tile in tiles]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def weight_gradient(self, dy_TN: Tensor, x_TK: Tensor) -> Tensor:
        if not (dy_TN.numel() and x_TK.numel()):
            return dy_TN.new_zeros(dy_TN.shape[1], x_TK.shape[1])
        dy_NT, x_KT = (prepare(self.chip, tokens.T, self._exact) for tokens in (dy_TN, x_TK))
        return product(self.chip, dy_NT, x_KT, dy_TN.dtype)


class OffloadOps(OffloadedLinear, CpuOps):
    pass


class InvariantOffloadOps(OffloadedLinear, InvariantOps):
    """Batch-invariant offload. The chip sums in its own order, so it gets the same problem whatever the layout."""

    _exact = True

    def token_matmul(self, a_TK: Tensor, b_NK: Tensor) -> Tensor:
        return super().token_matmul(a_TK.contiguous(), b_NK)

    def weight_gradient(self, dy_TN: Tensor, x_TK: Tensor) -> Tensor:
        # Tokens that add nothing are left out, and the rest sorted by their bytes. Adding 0 turns -0 into 0.
        tokens = torch.cat((dy_TN, x_TK), dim=1)[dy_TN.any(dim=1)].float() + 0.0
        order = tokens.numpy().view(f"V{4 * tokens.shape[1]}")[:, 0].argsort()
        return super().weight_gradient(*tokens[order].split((dy_TN.shape[1], x_TK.shape[1]), dim=1))


class _OffloadedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_NK: Tensor, ops: OffloadedLinear) -> Tensor:
        ctx.save_for_backward(x, weight_NK)
        ctx.ops = ops
        # Detached, the result is no view, which autograd would forbid callers to change in place.
        return ops.token_matmul(_flatten_tokens(x), weight_NK).view(*x.shape[:-1], -1).to(x.dtype).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight_NK), (wants_dx, wants_dweight, _), dy_TN = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            _flatten_tokens(dy),
        )
        return (
            ctx.ops.token_matmul(dy_TN, weight_NK.T).view(x.shape).to(x.dtype) if wants_dx else None,
            ctx.ops.weight_gradient(dy_TN, _flatten_tokens(x)).to(weight_NK.dtype) if wants_dweight else None,
            None,
        )


def _flatten_tokens(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])

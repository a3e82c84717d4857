"""A router: it picks each token's experts, and takes the tokens there and their results back.

Shapes: B batch, T time, C width, E experts, K experts of a token, N = B * T * K picks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vktrain.backend.ops import Ops


class SortedPicks(NamedTuple):
    """The picks in the order of their experts, which is that of the rows of `grouped_linear`."""

    #: Each row's pick, and each pick's row.
    order_N: Tensor
    places_N: Tensor
    #: Where each expert's rows end, and how many of them each sequence has.
    ends_E: Tensor
    counts_BE: Tensor


class Router:
    """Picks and sorts a layer's experts, and keeps what its last pass made. In a replay, the picks are `given`."""

    def __init__(self, given: Tensor | None = None) -> None:
        self.given = given
        self.logits_BTE = self.experts_BTK = self.order_N = self.places_N = self.ends_E = torch.empty(0)

    def __call__(self, ops: Ops, logits_BTE: Tensor, count: int) -> Tensor:
        experts_BTK = ops.top_k(logits_BTE, count) if self.given is None else self.given.to(logits_BTE.device)
        self.logits_BTE, self.experts_BTK = logits_BTE, experts_BTK
        return experts_BTK

    def sort(self, experts_BTK: Tensor, count: int) -> SortedPicks:
        # Floats are sorted, since some chips sort integers on their host.
        order_N, counts_BE = experts_BTK.flatten().float().argsort(stable=True), count_picks(experts_BTK, count)
        places_N = torch.empty_like(order_N).scatter_(0, order_N, torch.arange(len(order_N), device=order_N.device))
        self.order_N, self.places_N, self.ends_E = order_N, places_N, counts_BE.sum(0).cumsum(0).int()
        return SortedPicks(order_N, places_N, self.ends_E, counts_BE)

    def gates(self, probabilities_BTE: Tensor, experts_BTK: Tensor, order_N: Tensor, normalize: bool) -> Tensor:
        """The factor of each row's result."""
        gates_BTK = probabilities_BTE.gather(2, experts_BTK)
        gates_BTK = gates_BTK / gates_BTK.sum(2, keepdim=True) if normalize else gates_BTK
        return gates_BTK.flatten().index_select(0, order_N)

    def dispatch(self, x_TC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        """Each row's token."""
        return _Dispatch.apply(x_TC, tokens_N, places_TK)

    def combine(self, y_NC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _Combine.apply(y_NC, tokens_N, places_TK)


def count_picks(experts_BTK: Tensor, count: int) -> Tensor:
    """How often each sequence has picked each expert. Unlike `bincount`, it does not wait for the device."""
    picks_BN = experts_BTK.flatten(1)
    return picks_BN.new_zeros(len(picks_BN), count).scatter_add_(1, picks_BN, torch.ones_like(picks_BN))


def _sum_by_token(rows_NC: Tensor, places_TK: Tensor) -> Tensor:
    wide = torch.promote_types(rows_NC.dtype, torch.float32)
    return rows_NC.index_select(0, places_TK.flatten()).unflatten(0, places_TK.shape).sum(1, dtype=wide)


class _Dispatch(torch.autograd.Function):
    """`Router.dispatch`. Autograd would add the gradients with atomics, in an order that varies."""

    @staticmethod
    def forward(ctx: Any, x_TC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        ctx.save_for_backward(places_TK)
        return x_TC.index_select(0, tokens_N)

    @staticmethod
    def backward(ctx: Any, dy_NC: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(dy_NC, *ctx.saved_tensors).to(dy_NC.dtype), None, None


class _Combine(torch.autograd.Function):
    """`Router.combine`, which is the transpose of `_Dispatch`."""

    @staticmethod
    def forward(ctx: Any, y_NC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        ctx.save_for_backward(tokens_N)
        ctx.dtype = y_NC.dtype
        return _sum_by_token(y_NC, places_TK)

    @staticmethod
    def backward(ctx: Any, dy_TC: Tensor) -> tuple[Tensor, None, None]:
        return dy_TC.to(ctx.dtype).index_select(0, *ctx.saved_tensors), None, None

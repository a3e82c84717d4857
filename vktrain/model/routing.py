"""A router: it picks each token's experts, and sorts the picks by expert.

Shapes: B batch, T time, E experts, K experts of a token, N = B * T * K picks.
"""

from typing import NamedTuple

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


def count_picks(experts_BTK: Tensor, count: int) -> Tensor:
    """How often each sequence has picked each expert. Unlike `bincount`, it does not wait for the device."""
    picks_BN = experts_BTK.flatten(1)
    return picks_BN.new_zeros(len(picks_BN), count).scatter_add_(1, picks_BN, torch.ones_like(picks_BN))

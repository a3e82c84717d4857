"""The reference of a router's choice, and a layer's routing as part of its recorded call.

Rounding flips near-ties between experts, and one flipped token would swamp a replay. So the choice is held to the
logits that it was really made from, the logits are a result of the block, and a replay is given the choice.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vktrain.model.routing import Router, SortedPicks
from vktrain.numerics.call import row_checksums

#: The names that the chosen experts have among a block's inputs, and the logits among its results.
ROUTING, ROUTER_LOGITS = "routing", "router logits"
#: What the name of a weight starts with if it is a stack of the experts' matrices.
STACKED = "experts_"


class ReferenceRouter(Router):
    """A router that trusts none of the device's sorting and indexing, whose faults a replay there would repeat."""

    def sort(self, experts_BTK: Tensor, count: int) -> SortedPicks:
        picks_BN = experts_BTK.cpu().flatten(1)
        counts_BE = torch.stack([picks.bincount(minlength=count) for picks in picks_BN])
        ends_E = torch.tensor([*accumulate(counts_BE.sum(0).tolist())], dtype=torch.int32)
        order_N = picks_BN.flatten().sort(stable=True).indices
        return SortedPicks(*(t.to(experts_BTK.device) for t in (order_N, order_N.sort().indices, ends_E, counts_BE)))

    def gates(self, probabilities_BTE: Tensor, experts_BTK: Tensor, order_N: Tensor, normalize: bool) -> Tensor:
        gates_N = super().gates(probabilities_BTE.cpu(), experts_BTK.cpu(), order_N.cpu(), normalize)
        return gates_N.to(probabilities_BTE.device)

    def dispatch(self, x_TC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        return _SumsOfRows.apply(x_TC, tokens_N[:, None], places_TK)

    def combine(self, y_NC: Tensor, tokens_N: Tensor, places_TK: Tensor) -> Tensor:
        return _SumsOfRows.apply(y_NC, places_TK, tokens_N[:, None])


class _SumsOfRows(torch.autograd.Function):
    """For each line of `terms`, the sum of those rows of x. Each line of `uses` lists the sums that one row is in."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: Tensor, uses: Tensor) -> Tensor:
        ctx.uses, ctx.dtype = uses, x.dtype
        return _sums_of_rows(x, terms)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sums_of_rows(gradient, ctx.uses).to(ctx.dtype), None, None


def _sums_of_rows(x: Tensor, terms: Tensor) -> Tensor:
    """The sums, in FP32 at least. The host selects the rows if the checksums of the device's are not the right ones."""
    index = terms.flatten()
    rows = x.index_select(0, index)
    if not x.is_cpu and not torch.equal(row_checksums(rows).cpu(), row_checksums(x).cpu()[index.cpu()]):
        rows = x.cpu()[index.cpu()].to(x.device)
    if terms.shape[1] == 1:
        return rows
    first, *others = rows.unflatten(0, terms.shape).unbind(1)
    return sum(others, first.to(torch.promote_types(x.dtype, torch.float32)))


def group_sizes(ends: Tensor) -> list[int]:
    """The rows of each expert in a call of `grouped_linear`."""
    last = ends.tolist()
    return [end - start for start, end in zip([0, *last], last, strict=False)]


def best_experts(scores: Tensor, k: int, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The indices of the k highest scores. Where those `given` are k different ones that are as high, those."""
    top, best = (t[..., :k] for t in scores.float().sort(dim=-1, descending=True, stable=True))
    if "out" not in given or given["out"].shape != best.shape:
        return {"out": best.float()}
    chosen = given["out"].long().clamp(0, scores.shape[-1] - 1)
    are_different = (chosen.float().sort(-1).values.diff(dim=-1) != 0).all(-1, keepdim=True)
    are_best = (scores.float().gather(-1, chosen).sort(-1, descending=True).values == top).all(-1, keepdim=True)
    # A NaN has no order, and is the fault of whatever made it.
    is_right = (are_different & are_best) | scores.isnan().any(-1, keepdim=True)
    return {"out": torch.where(is_right, chosen, best).float()}


def wrong_experts(where: str, got: Tensor, right: Tensor) -> str:
    """The finding of a call of `top_k` whose result is not the right one."""
    is_wrong = (got != right).any(-1)
    return f"top_k in {where} sent {int(is_wrong.sum()):,} of {is_wrong.numel():,} tokens to a wrong expert."

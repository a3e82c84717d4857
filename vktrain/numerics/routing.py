"""The reference of a router's choice, and a layer's routing as part of its recorded call.

Rounding flips near-ties between experts, and one flipped token would swamp a replay. So the choice is held to the
logits that it was really made from, the logits are a result of the block, and a replay is given the choice.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

#: The names that the chosen experts have among a block's inputs, and the logits among its results.
ROUTING, ROUTER_LOGITS = "routing", "router logits"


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

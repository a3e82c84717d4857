"""Checks the routing of every token in every layer, on the device and without waiting for it.

Shapes: L routed layers, T tokens, E experts, K experts of a token, N = T * K picks.
"""

from contextlib import ExitStack

import torch
from torch import Tensor

from vktrain.model.decoder import Decoder


class RoutingMeter:
    """Gives each routed layer 1 if a token has not gone to its best experts, and else 0. No rounding enters that."""

    def __init__(self, model: Decoder, device: torch.device) -> None:
        self.blocks, self._model = list(model.routers), model
        self._is_wrong_L = torch.zeros(len(self.blocks), dtype=torch.bool, device=device)

    def watch(self, hooks: ExitStack) -> None:
        if self.blocks:
            hooks.enter_context(self._model.register_forward_hook(lambda *_: self._check_pass()))

    def take(self) -> Tensor:
        """The values of the passes since the last call."""
        found, self._is_wrong_L = self._is_wrong_L, torch.zeros_like(self._is_wrong_L)
        return found.float()

    def _check_pass(self) -> None:
        kept = [(r.logits_BTE, r.experts_BTK, r.order_N, r.places_N, r.ends_E) for r in self._model.routers.values()]
        logits_LBTE, experts_LBTK, *sorting = (torch.stack(layers) for layers in zip(*kept, strict=True))
        experts_LTK = experts_LBTK.flatten(1, 2).long()
        self._is_wrong_L |= _misses_the_best(logits_LBTE.flatten(1, 2), experts_LTK)
        self._is_wrong_L |= _is_missorted(experts_LTK.flatten(1), *sorting)


def _misses_the_best(logits_LTE: Tensor, experts_LTK: Tensor) -> Tensor:
    """Whether a token has an expert twice, or one whose logit is below that of another. It overwrites the logits."""
    least_LT = logits_LTE.gather(2, experts_LTK).amin(2)
    is_passed_over_LT = logits_LTE.scatter_(2, experts_LTK, -torch.inf).amax(2) > least_LT
    index_K = torch.arange(experts_LTK.shape[2], device=experts_LTK.device)
    is_repeated_LTKK = (experts_LTK[..., None] == experts_LTK[..., None, :]) & (index_K[:, None] < index_K)
    return is_passed_over_LT.any(1) | is_repeated_LTKK.flatten(1).any(1)


def _is_missorted(experts_LN: Tensor, order_LN: Tensor, places_LN: Tensor, ends_LE: Tensor) -> Tensor:
    """Whether a pick's row lies outside its expert's group, or is that of another pick."""
    starts_LE = torch.cat((torch.zeros_like(ends_LE[:, :1]), ends_LE[:, :-1]), 1)
    is_outside_LN = (places_LN < starts_LE.gather(1, experts_LN)) | (places_LN >= ends_LE.gather(1, experts_LN))
    is_taken_LN = order_LN.gather(1, places_LN) != torch.arange(order_LN.shape[1], device=order_LN.device)
    return (is_outside_LN | is_taken_LN).any(1)

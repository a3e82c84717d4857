"""Faults in a mixture of experts, after public reports. None of them shows in the first steps' losses."""

import torch
from torch import Tensor, nn

from vktrain.backend import Ops
from vktrain.distributed.shard import is_sharded, local
from vktrain.faults.engine import FaultyEngine
from vktrain.faults.kernels import tamper
from vktrain.model.decoder import Block
from vktrain.optim.protocol import Update

_TILE = 16


class RouterGradientLost(Ops):
    def router_softmax(self, logits: Tensor, balancing: Tensor) -> Tensor:
        return tamper(super().router_softmax(logits, balancing), torch.zeros_like)


class BalancingGradientLost(Ops):
    def router_softmax(self, logits: Tensor, balancing: Tensor) -> Tensor:
        return super().router_softmax(logits, torch.zeros_like(balancing))


class UninitializedRows(Ops):
    """The last group is cut to whole tiles, and the rows past it keep what was in their memory: earlier rows."""

    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        y, row = super().grouped_linear(x, weight, ends), torch.arange(len(x), device=x.device)
        first = torch.where(ends < len(x), ends, 0).max()
        is_past = row >= first + (len(x) - 1 - first) // _TILE * _TILE
        return torch.where(is_past[:, None], y.detach().roll(_TILE + 1, 0), y)


class WrongExpert(Ops):
    """One of the last token's picks is the expert that suits it least."""

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        picks = super().top_k(scores, k).clone()
        picks[-1, -1, 0] = scores[-1, -1].argmin()
        return picks


def balancing_gradient_scaled(block: Block) -> None:
    """As if two ranks had each added the whole balancing loss."""

    def double(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        named = zip(block.spec.arguments, inputs, strict=False)
        return tuple(2 * given if name == "token_weights" else given for name, given in named)

    block.register_forward_pre_hook(double)


class ClipWithoutExperts(FaultyEngine):
    def _update(self, loss: Tensor, lr: float) -> Update:
        gradients = self.gradients()
        squares = torch.stack(
            [local(g).square().sum() for name, g in gradients.items() if ".experts_" not in name]
        ).sum()
        squares = self._world.sum_on_device(squares) if is_sharded(gradients) else squares
        return self.optimizer.step(loss, squares.sqrt() / self.optimizer.loss_scale, lr)

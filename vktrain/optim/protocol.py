"""The optimizer protocol, with what all optimizers share: clipping, loss scaling, and skipping.

Every decision is a tensor, so the host never waits.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from vktrain.backend import Backend
from vktrain.config.schema import Config, OptimizerConfig
from vktrain.distributed.shard import TensorOrShard, local
from vktrain.distributed.world import World

_CLIP_EPS = 1e-6
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000
_ROW = 4096


@dataclass(frozen=True)
class Update:
    """What an optimizer step did, as tensors on the device."""

    grad_norm: Tensor
    #: The gradient overflowed, so the weights and the optimizer's state are as they were.
    skipped: Tensor
    #: No smaller loss scale can help. This update and every later one are skipped.
    halted: Tensor


class ReferenceRule(Protocol):
    """One update of one parameter in elementary arithmetic. The update check replays it, and the twin trains by it."""

    @property
    def name(self) -> str:
        """Its name in findings. An entry `update.NAME` in the contract gives it limits of its own."""

    @property
    def state_names(self) -> tuple[str, ...]:
        """The state tensors that it reads and writes. Each has the parameter's shape, and starts at zero."""

    @property
    def elementwise(self) -> bool:
        """Whether it can be replayed on a flat shard. Otherwise it is given whole tensors."""

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """The new weight, followed by the new state, in the dtype of the old. `gradient` is already clipped."""


class Optimizer(ABC):
    """Updates this rank's FP32 master weights from their `grad`. The loss scale stays 1 unless `scale_loss` is set."""

    def __init__(
        self, masters: Mapping[str, TensorOrShard], config: OptimizerConfig, fused: bool, scale_loss: bool
    ) -> None:
        self.masters, self.config, self.fused, self._scale_loss = dict(masters), config, fused, scale_loss
        device = local(next(iter(masters.values()))).device
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if scale_loss else 1.0, device=device)
        self.halted = torch.tensor(False, device=device)
        self._steps_at_scale = torch.zeros((), device=device)

    @classmethod
    def of_run(
        cls, masters: Mapping[str, TensorOrShard], config: Config, backend: Backend, world: World
    ) -> "Optimizer":
        """The optimizer of a run. It may be a collective."""
        return cls(masters, config.optimizer, backend.fused_optimizer, scales_loss(config))

    @staticmethod
    @abstractmethod
    def reference_rule(config: Config, name: str, shape: Sequence[int], count: float, lr: float) -> ReferenceRule:
        """The rule for that parameter's update number `count`, from 1. It owes nothing to a live optimizer."""

    @abstractmethod
    def apply(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        """Updates the masters by their gradients over `divisor`, which unscales and clips them, unless `skipped`."""

    @abstractmethod
    def state_of(self, name: str) -> dict[str, TensorOrShard]:
        """One parameter's live state: `step`, which counts its updates, and its rule's `state_names`."""

    def grad_norm(self) -> Tensor:
        """The L2 norm of this rank's gradient shards, unscaled and before clipping."""
        parts = [gradient for gradient in self.gradients() if gradient.numel()] or [self.loss_scale.new_zeros(1)]
        if self.loss_scale.device.type == "cpu":
            # The CPU kernel sums squares one by one, which loses whole digits in a large matrix.
            parts = [torch.linalg.vector_norm(rows, dim=-1) for gradient in parts for rows in _in_rows(gradient)]
        return nn.utils.get_total_norm(parts) / self.loss_scale

    def step(self, loss: Tensor, grad_norm: Tensor, lr: float) -> Update:
        """Clips by the global `grad_norm`, and applies or skips the update."""
        overflow = ~grad_norm.isfinite()
        self.halted = self.halted | ~loss.isfinite() | (overflow & (self.loss_scale <= 1))
        skipped = overflow | self.halted
        divisor = self.loss_scale
        if self.config.clip is not None:
            divisor = divisor * ((grad_norm + _CLIP_EPS) / self.config.clip).clamp(min=1)
        self.apply(lr, divisor, skipped)
        if self._scale_loss:
            self._adapt_scale(overflow & ~self.halted)
        return Update(grad_norm, skipped, self.halted)

    def state(self) -> dict[str, TensorOrShard]:
        """The live tensors that a checkpoint must hold."""
        state = {f"{name}/{key}": value for name in self.masters for key, value in self.state_of(name).items()}
        return state | {"loss_scale": self.loss_scale, "steps_at_scale": self._steps_at_scale}

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in map(local, self.masters.values()) if p.grad is not None]

    def _adapt_scale(self, overflow: Tensor) -> None:
        steps = self._steps_at_scale + 1
        grow = steps >= _STEPS_BEFORE_GROWTH
        self.loss_scale = self.loss_scale * torch.where(overflow, 0.5, torch.where(grow, 2.0, 1.0))
        self._steps_at_scale = torch.where(overflow | grow, 0.0, steps)


def scales_loss(config: Config) -> bool:
    return config.float_precision == "fp16"


def clip_factor(config: OptimizerConfig, grad_norm: float) -> float:
    """The reference for clipping: the factor that it applies to every gradient."""
    return 1.0 if config.clip is None else min(1.0, config.clip / (grad_norm + _CLIP_EPS))


def _in_rows(gradient: Tensor) -> list[Tensor]:
    """The gradient in short rows. A flat shard has none of its own."""
    if gradient.ndim > 1 or len(gradient) <= _ROW:
        return [gradient]
    even = len(gradient) // _ROW * _ROW
    return [gradient[:even].view(-1, _ROW), gradient[even:]]

"""AdamW, and its reference rule. Matrices decay, and norm weights do not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vktrain.config.schema import Config, OptimizerConfig
from vktrain.distributed.shard import TensorOrShard, local, shard_like
from vktrain.optim.protocol import Optimizer

# torch's foreach update makes an FP32 temporary as large as its group of weights.
_ELEMENTS_PER_GROUP = 1 << 28


@dataclass(frozen=True)
class AdamWRule:
    """AdamW's update number `count`, from 1, of one parameter."""

    name: ClassVar[str] = "adamw"
    state_names: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    elementwise: ClassVar[bool] = True

    count: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        mean = self.beta1 * state[0] + (1 - self.beta1) * gradient
        square = self.beta2 * state[1] + (1 - self.beta2) * gradient * gradient
        spread = square.sqrt() / math.sqrt(1 - self.beta2**self.count) + self.eps
        move = self.lr / (1 - self.beta1**self.count) * mean / spread
        return [weight * (1 - self.lr * self.weight_decay) - move, mean, square]


class AdamW(Optimizer):
    """`torch.optim.AdamW` on this rank's master weights: fused, or else foreach on a device that has those kernels."""

    def __init__(
        self, masters: Mapping[str, TensorOrShard], config: OptimizerConfig, fused: bool, scale_loss: bool
    ) -> None:
        super().__init__(masters, config, fused, scale_loss)
        matrices = [local(m) for m in masters.values() if len(m.shape) > 1]
        groups = [
            *(
                {"params": each, "weight_decay": config.weight_decay}
                for each in ([matrices] if fused else _grouped(matrices))
            ),
            {"params": [local(m) for m in masters.values() if len(m.shape) <= 1], "weight_decay": 0.0},
        ]
        # Given `fused=False`, torch would not consider foreach either, and would loop over the tensors.
        betas = config.beta1, config.beta2
        self._adamw = torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=fused or None)
        for parameter in map(local, masters.values()):
            moments = {name: torch.zeros_like(parameter) for name in AdamWRule.state_names}
            self._adamw.state[parameter] = {
                "step": torch.zeros((), device=parameter.device if fused else "cpu")
            } | moments

    @staticmethod
    def reference_rule(config: Config, name: str, shape: Sequence[int], count: float, lr: float) -> AdamWRule:
        own = config.optimizer
        return AdamWRule(count, lr, own.beta1, own.beta2, own.eps, own.weight_decay if len(shape) > 1 else 0.0)

    def state_of(self, name: str) -> dict[str, TensorOrShard]:
        master = self.masters[name]
        state = self._adamw.state[local(master)]
        return {key: value if key == "step" else shard_like(master, value) for key, value in state.items()}

    def apply(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = lr
        if self.fused:
            # The fused kernel unscales, clips and skips in its one pass over the gradients.
            vars(self._adamw).update(grad_scale=divisor, found_inf=skipped.float())
            self._adamw.step()
        elif not skipped and (gradients := self.gradients()):
            # The host has just waited for `skipped`, and torch_npu has this kernel only for a number.
            torch._foreach_div_(gradients, divisor.item())
            self._adamw.step()


def _grouped(weights: list[Tensor]) -> list[list[Tensor]]:
    """The weights in groups of at most `_ELEMENTS_PER_GROUP` elements. A larger one is alone."""
    groups: list[list[Tensor]] = []
    for weight in weights:
        if not groups or sum(map(Tensor.numel, [*groups[-1], weight])) > _ELEMENTS_PER_GROUP:
            groups.append([])
        groups[-1].append(weight)
    return groups

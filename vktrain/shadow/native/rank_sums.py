"""Compares, at every step, a sample of each parameter's reduced gradient with the sum of all ranks' passes.

The invariants are linear and stay within a block, so they still hold if a pass or a rank's share of a block is lost.
Shapes: N blocks, W the most weights of a block, S sampled elements.
"""

from contextlib import ExitStack

import torch
from torch import Tensor

from vktrain.distributed.shard import is_sharded
from vktrain.numerics.contract import load_contract
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.sample import ElementSample, sample_of


class RankSumMeter:
    """Works on the device, and never waits for it. In any precision these sums are FP32, and so is their error."""

    def __init__(self, context: ShadowContext) -> None:
        self._engine, self._world, size = context.engine, context.world, load_contract().sampling.spot_elements
        terms = context.world.size * context.layout.passes
        blocks = context.engine.model.spec.blocks.values() if terms > 1 else ()
        #: The blocks that it watches.
        self.blocks = [block.name for block in blocks]
        most = max((len(block.weights) for block in blocks), default=0)
        # The sum of this rank's passes, its size, and what the optimizer consumes.
        self._sums_3NWS = torch.zeros(3, len(self.blocks), most, size, device=context.backend.device)
        self._samples: dict[str, tuple[ElementSample, Tensor]] = {}
        for row, block in enumerate(blocks):
            for column, (key, weight) in enumerate(block.weights.items()):
                if not weight.tied_to:
                    sample = sample_of(weight.shape, size, 0)
                    self._samples[block.parameter(key)] = sample, self._sums_3NWS[:, row, column, : len(sample)]

    def watch(self, hooks: ExitStack) -> None:
        """Begins a step. `hooks` is closed after its backward passes."""
        if self.blocks:
            self._sums_3NWS.zero_()
            hooks.enter_context(self._engine.watch_own_gradients(self._add))

    def take(self) -> Tensor:
        """The largest relative difference among each block's weights, once the gradients are reduced. A collective."""
        if not self.blocks:
            return self._sums_3NWS.new_zeros(0)
        gradients, (total_NWS, sizes_NWS, consumed_NWS) = self._engine.gradients(), self._sums_3NWS
        for name, (sample, sums_3S) in self._samples.items():
            sums_3S[2, sample.span(gradients[name])] = sample.of(gradients[name])
        torch.abs(total_NWS, out=sizes_NWS)
        self._world.sum_on_device(self._sums_3NWS if is_sharded(gradients) else self._sums_3NWS[:2])
        differences_NW = (consumed_NWS - total_NWS).abs().sum(2) / sizes_NWS.sum(2).clamp(min=1e-30)
        return differences_NW.amax(1).clamp(max=1e6)

    def _add(self, name: str, gradient: Tensor) -> None:
        sample, sums_3S = self._samples[name]
        sums_3S[0].add_(sample.of(gradient))

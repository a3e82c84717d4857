"""Compares, at every step, a sample of each block's reduced gradient with the sum of the ranks' own.

The invariants are linear and stay within a block, so they still hold if a rank's share of a whole block is lost.
Shapes: N blocks, S sampled elements.
"""

import math
from contextlib import ExitStack

import torch
from torch import Tensor

from vktrain.distributed.shard import is_sharded
from vktrain.numerics.contract import load_contract
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.sample import ElementSample


class RankSumMeter:
    """Works on the device, and never waits for it."""

    def __init__(self, context: ShadowContext) -> None:
        self._engine, self._world, size = context.engine, context.world, load_contract().sampling.spot_elements
        blocks = context.engine.model.spec.blocks.values() if context.world.size > 1 else ()
        #: The blocks that it watches, each by its first matrix of its own. An engine may reduce vectors apart, and
        #: the invariants hold those to the matrices.
        self.blocks = [block.name for block in blocks]
        self._samples: dict[str, tuple[int, ElementSample]] = {}
        for row, block in enumerate(blocks):
            key, weight = min(block.weights.items(), key=lambda item: (bool(item[1].tied_to), len(item[1].shape) < 2))
            elements = math.prod(weight.shape)
            self._samples[block.parameter(key)] = row, ElementSample(0, math.ceil(elements / size) | 1, elements)
        # The sum of this rank's passes, the sum of their sizes, and what the optimizer consumes.
        self._sums_3NS = torch.zeros(3, len(self.blocks), size, device=context.backend.device)

    def watch(self, hooks: ExitStack) -> None:
        """Begins a step. `hooks` is closed after its backward passes."""
        if self.blocks:
            self._sums_3NS.zero_()
            hooks.enter_context(self._engine.watch_own_gradients(self._add))

    def take(self) -> Tensor:
        """Each block's relative difference, once the gradients are reduced. A collective."""
        if not self.blocks:
            return self._sums_3NS.new_zeros(0)
        gradients = self._engine.gradients()
        for name, (row, sample) in self._samples.items():
            self._sums_3NS[2, row, sample.span(gradients[name])] = sample.of(gradients[name])
        self._world.sum_on_device(self._sums_3NS if is_sharded(gradients) else self._sums_3NS[:2])
        total_NS, sizes_NS, consumed_NS = self._sums_3NS
        return ((consumed_NS - total_NS).abs().sum(1) / sizes_NS.sum(1).clamp(min=1e-30)).clamp(max=1e6)

    def _add(self, name: str, gradient: Tensor) -> None:
        if name in self._samples:
            row, sample = self._samples[name]
            term = sample.of(gradient).float()
            self._sums_3NS[:2, row, : len(sample)] += torch.stack((term, term.abs()))

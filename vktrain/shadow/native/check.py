"""What the shadow of vktrain's own trainer asks of a kind of check."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from vktrain.engine.observer import Step
from vktrain.model.decoder import Block
from vktrain.model.quantized import Product, watching
from vktrain.model.spec import split_parameter_name
from vktrain.optim.protocol import Update
from vktrain.record.schema import Observation
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.schedule import Due

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Round(Due):
    """What is due, and where in the step's batch. `micro_batch` and `sequence` may differ from rank to rank."""

    step: Step
    micro_batch: int
    #: For a spot check: the sequence of that micro-batch, and how many of its first tokens.
    sequence: int | None = None
    tokens: int | None = None

    def own(self, tensors: Mapping[str, T]) -> dict[str, T]:
        """The entries of these blocks' parameters."""
        return {name: tensors[name] for name in tensors if split_parameter_name(name)[0] in self.blocks}


class Check:
    """A kind of check. All ranks call it at the same steps, with the same blocks, so it may run collectives."""

    def __init__(self, context: ShadowContext) -> None:
        self.context = context

    def before_step(self, due: Round, hooks: ExitStack) -> None:
        """Starts to record. `hooks` is closed after the backward pass."""

    def before_update(self, due: Round, loss: Tensor) -> list[Observation]:
        return []

    def after_step(self, due: Round, update: Update) -> list[Observation]:
        return []

    def forget(self) -> None:
        """Drops what was recorded in this step."""


def watch_products(
    context: ShadowContext,
    block: Block,
    due: Round,
    watcher: Callable[[Product], None],
    hooks: ExitStack,
    out_of_memory: Callable[[], None],
) -> None:
    """Shows `watcher` the block's quantized products in the round's micro-batch, forward and backward."""
    passes = 0

    def count(module: object, inputs: object) -> None:
        nonlocal passes
        passes += 1

    def show(product: Product) -> None:
        if passes == due.micro_batch + 1:
            with context.clock.pause_for(due.activity), context.backend.full_precision():
                try:
                    watcher(product)
                except torch.OutOfMemoryError:
                    out_of_memory()

    hooks.enter_context(block.register_forward_pre_hook(count))
    hooks.enter_context(watching(block.linears.values(), show))

"""Measures what an 8-bit format costs each linear. That has no say in the verdict, and needs no shadow."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vktrain.backend.quantization import QUANTIZED_MAX
from vktrain.config.parse import parse_as
from vktrain.engine.observer import Observer, State, Step
from vktrain.model.quantized import OPERANDS, Operand, Product, Result, watching
from vktrain.record.files import plain
from vktrain.record.schema import ProductCost, Quantization, Summary
from vktrain.shadow.native.context import ShadowContext

_EVERY, _ROWS = 100, 256


class QuantizationMeter(Observer):
    """Samples rows of the first micro-batch's products: at a launch's first and last step, and every hundredth."""

    state_key = "quantization"

    def __init__(self, context: ShadowContext) -> None:
        self._context, self._hooks, self._is_first_step = context, ExitStack(), True
        self._figures: dict[tuple[str, str, Result], Tensor] = {}
        kernel = context.backend.quantized_kernel(context.config.precision)
        self._latest = Quantization(context.precision, kernel is None, kernel)

    def before_step(self, step: Step) -> None:
        if self._is_first_step or step.number % _EVERY == 0 or step.number == self._context.config.last_step:
            for name, block in self._context.engine.model.blocks.items():
                self._hooks.enter_context(watching(block.linears.values(), partial(self._measure, name)))
        self._is_first_step = False

    def before_update(self, step: Step, loss: Tensor) -> None:
        self._hooks.close()
        figures, self._figures = self._figures, {}
        rows = torch.stack(list(figures.values())).tolist() if figures else []
        # A step that overflowed says nothing of the format.
        if rows and all(math.isfinite(row[0]) for row in rows):
            costs = {
                place: ProductCost(
                    *place, error, *(dict(zip(OPERANDS[place[2]], shares[at::2], strict=True)) for at in (0, 1))
                )
                for place, (error, *shares) in zip(figures, rows, strict=True)
            }
            forward = [place for place in figures if place[2] == "out"]
            products = tuple(costs[layer, weight, name] for layer, weight, _ in forward for name in OPERANDS)
            self._latest = replace(self._latest, step=step.number, products=products)

    def summarize(self, summary: Summary, caveats: Sequence[str]) -> Summary:
        return replace(summary, quantization=self._latest)

    def state(self) -> State:
        return State(values=plain(self._latest))

    def restore(self, values: dict[str, Any]) -> None:
        stored = parse_as(Quantization, values)
        self._latest = replace(self._latest, step=stored.step, products=stored.products)

    def _measure(self, layer: str, product: Product) -> None:
        if (place := (layer, product.weight, product.name)) not in self._figures:
            rows = _sampled(product.result_MN)
            with self._context.backend.full_precision():
                error = product.error_in(rows).float()
            share = error.norm() / (product.result_MN[rows].float() - error).norm().clamp(min=1e-30)
            self._figures[place] = torch.stack([share, *_losses(product.a), *_losses(product.b)])


def _losses(operand: Operand) -> tuple[Tensor, Tensor]:
    """The share of values at the format's largest magnitude, and that of those which have become zero."""
    rows = _sampled(operand.source_MK)
    values = operand.values_MK[rows].float()
    vanished = (values == 0) & (operand.source_MK[rows] != 0)
    return (values.abs() >= QUANTIZED_MAX[operand.numbers]).float().mean(), vanished.float().mean()


def _sampled(matrix: Tensor) -> slice:
    # An odd step, so that it does not meet the same few positions of every sequence.
    return slice(None, None, len(matrix) // _ROWS | 1)

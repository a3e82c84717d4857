"""Compares a small tile of one quantized linear's three products with the exact one, at every step.

The invariants of a quantized layer are too noisy to show a slight shrink, and a small model has few spot checks.
"""

import math
from contextlib import ExitStack

import torch
from torch import Tensor

from vktrain.model.quantized import Operand, Product, watching
from vktrain.numerics.call_site import short_sum
from vktrain.numerics.contract import load_contract
from vktrain.numerics.quantization import by_recipe, exact_product, scales_of
from vktrain.shadow.native.context import ShadowContext


class ProductMeter:
    """Works on the device, without waiting for it. It takes the scales as they are, and leaves those to replays."""

    def __init__(self, context: ShadowContext) -> None:
        self._context, self._contract = context, load_contract()
        layers = [block for block in context.engine.model.blocks.values() if block.linears]
        self.blocks = [layer.spec.name for layer in layers]
        by_layer = [[(index, linear) for linear in layer.linears.values()] for index, layer in enumerate(layers)]
        self._linears = sorted((place, index, linear) for own in by_layer for place, (index, linear) in enumerate(own))
        self._wrong = torch.zeros(len(layers), dtype=torch.bool, device=context.backend.device)

    def watch(self, step: int, hooks: ExitStack) -> None:
        """Picks this step's linear, and looks at its first pass."""
        if not self._linears:
            return
        (turn, place), seen = divmod(step, len(self._linears)), set[str]()
        _, layer, linear = self._linears[place]

        def look(product: Product) -> None:
            if product.name not in seen:
                seen.add(product.name)
                with self._context.clock.charge("invariants"), self._context.backend.full_precision():
                    self._wrong[layer] |= self._is_wrong(product, turn)

        hooks.enter_context(watching([linear], look))

    def take(self) -> Tensor:
        """For each layer, whether a tile has been wrong since the last call."""
        found, self._wrong = self._wrong, torch.zeros_like(self._wrong)
        return found

    def _is_wrong(self, product: Product, turn: int) -> Tensor:
        contract, a, b = self._contract, product.a, product.b
        rows, columns = (self._range(length, turn) for length in product.result_MN.shape)
        quantized = a.values_MK[rows], scales_of(a.scales, rows), b.values_MK[columns], scales_of(b.scales, columns)
        got, exact = product.result_MN[rows, columns], exact_product(*quantized, torch.nn.functional.linear)
        formats = self._context.backend.formats("scaled_matmul", a.values_MK.dtype)
        floor = contract.floors[str(got.dtype).removeprefix("torch.")] + short_sum(formats, a.values_MK.shape[1])[1]
        explained = torch.maximum(torch.dist(exact.to(got.dtype).float(), exact), floor * exact.norm())
        is_wrong = torch.dist(got.float(), exact) > contract.limits["op.linear"].size * math.sqrt(2) * explained
        return is_wrong | self._is_misrounded(a, rows) | self._is_misrounded(b, columns)

    def _is_misrounded(self, operand: Operand, rows: slice) -> Tensor:
        given = {"out": operand.values_MK[rows].float(), "scales": scales_of(operand.scales, rows)}
        right = by_recipe(operand.source_MK[rows], operand.numbers, operand.scaling, given, self._contract.near_tie)
        is_wrong = ((right["out"] - given["out"]).abs() > 0).any()
        return is_wrong if operand.scaling == "tensor" else is_wrong | (right["scales"] != given["scales"]).any()

    def _range(self, length: int, turn: int) -> slice:
        size = self._contract.sampling.host_slice
        first = turn % math.ceil(length / size) * size
        return slice(max(0, min(first, length - size)), first + size)

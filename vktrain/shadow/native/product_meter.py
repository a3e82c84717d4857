"""Checks a small tile of a few quantized linears' products, and of their operands, at every step.

The invariants of a quantized layer are too noisy to show a slight shrink, and a stale weight may last only a step.
"""

import random
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.model.quantized import OPERANDS, Product, watching
from vktrain.numerics.call import HOST, Call
from vktrain.numerics.call_site import CallSite, ReplayResult, short_sum
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judge
from vktrain.numerics.products import naming_staleness, op_calls
from vktrain.numerics.quantization import by_recipe, exact_product
from vktrain.numerics.slices import Picker, slices
from vktrain.record.schema import Observation
from vktrain.shadow.native.context import ShadowContext

Tile = tuple[CallSite, Call]


class ProductMeter:
    """Screens the tiles on the device, without waiting for it, and keeps them a step for the host to judge."""

    def __init__(self, context: ShadowContext) -> None:
        self._context, self._contract = context, load_contract()
        self._layers = [block for block in context.engine.model.blocks.values() if block.linears]
        self.blocks = [layer.spec.name for layer in self._layers]
        self._wrong = torch.zeros(len(self._layers), dtype=torch.bool, device=context.backend.device)
        self._tiles: list[Tile] = []
        self._taken: list[Tile] = []
        self._suspects: dict[Observation, ReplayResult] = {}

    def watch(self, step: int, hooks: ExitStack) -> None:
        """Picks this step's linears, and a pass. After an evaluation, every layer has one, in the first pass."""
        config, sampling, layers = self._context.config, self._contract.sampling, len(self._layers)
        evaluations, since = divmod(step - 1, config.eval.every or step)
        count = min(layers, sampling.product_layers)
        visits = range(step * count, (step + 1) * count)
        self._tiles, pick = [], Picker(sampling.product_slice, random.Random(step))
        wanted = pick.rng.randrange(self._context.layout.passes)
        if evaluations and not since:
            visits, wanted = range(evaluations * layers, (evaluations + 1) * layers), 0
        for turn, index in (divmod(visit, layers) for visit in visits):
            linears = list(self._layers[index].linears.values())
            look = partial(self._look, index, pick, wanted, [])
            hooks.enter_context(watching([linears[(turn + index) % len(linears)]], look))

    def take(self) -> Tensor:
        """For each layer, whether a tile of this step looks wrong."""
        found, self._wrong = self._wrong, torch.zeros_like(self._wrong)
        self._taken, self._tiles = self._tiles, []
        return found

    def judge(self, step: int) -> list[Observation]:
        """The host's observations of the tiles last taken, where they exceed a limit."""
        judge, blocks = Judge(self._context.backend, HOST), self._context.engine.model.blocks
        self._suspects = {}
        for site, call in self._taken:
            judgment = judge.whole(site, call.to(HOST))
            if judgment.suspect:
                for seen in naming_staleness(judgment.observations, site, call, blocks[site.where].ctx.ops):
                    self._suspects[replace(seen, step=step, rank=self._context.world.rank)] = judgment.suspect
        return list(self._suspects)

    def suspect(self, seen: Observation) -> ReplayResult | None:
        """The tile behind an observation."""
        return self._suspects.get(seen)

    def _look(self, layer: int, pick: Picker, wanted: int, seen: list[str], product: Product) -> None:
        # A pass ends with the weight's gradient, and activation checkpointing repeats its forward product.
        is_due = seen.count("dweight") == wanted and seen[-1:] != [product.name]
        seen.append(product.name)
        if not is_due:
            return
        context = self._context
        with context.clock.charge("invariants"), context.backend.full_precision():
            block = CallSite(context.config.model, context.precision, self.blocks[layer])
            for site, whole in op_calls(block, product, 1 + list(OPERANDS).index(product.name)):
                (part,) = slices(str(site.op), whole, pick)
                inputs, outputs = ({k: t.clone() for k, t in group.items()} for group in (part.inputs, part.outputs))
                self._tiles.append((site, tile := Call(inputs, (), outputs)))
                self._wrong[layer] |= self._misrounds(site, tile) if site.op == "quantize" else self._errs(tile)

    def _errs(self, tile: Call) -> Tensor:
        contract, got, a = self._contract, tile.outputs["out"], tile.inputs["a"]
        exact = exact_product(**tile.inputs, matmul=F.linear)
        formats = self._context.backend.formats("scaled_matmul", a.dtype)
        floor = contract.floors[str(got.dtype).removeprefix("torch.")] + short_sum(formats, a.shape[1])[1]
        explained = torch.maximum(torch.dist(exact.to(got.dtype).float(), exact), floor * exact.norm())
        return torch.dist(got.float(), exact) > contract.limits["op.linear"].size * explained

    def _misrounds(self, site: CallSite, tile: Call) -> Tensor:
        given = {name: output.float() for name, output in tile.outputs.items()}
        numbers, scaling = (str(site.constants[name]) for name in ("numbers", "scaling"))
        right = by_recipe(tile.inputs["x"], numbers, scaling, given, self._contract.near_tie)
        return (right["out"] != given["out"]).any() | (right["scales"] != given["scales"]).any()

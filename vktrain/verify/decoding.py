"""Decoding with a KV cache against one whole pass over the same tokens, both with gradients off."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.backend import Ops
from vktrain.model.decoding import decode, forced, resident_weights, sampler
from vktrain.model.routing import Router
from vktrain.model.spec import ComputeContext, ModelSpec
from vktrain.numerics.call import Tensors
from vktrain.numerics.call_site import routing_call
from vktrain.numerics.routing import ROUTING
from vktrain.numerics.samples import Generator
from vktrain.record.conformance import Aggregates
from vktrain.verify.accuracy import aggregates
from vktrain.verify.candidate import Candidate, KernelError, implementation, under_test
from vktrain.verify.invariance import difference
from vktrain.verify.matrix import MODEL, Matrix, RowKey
from vktrain.verify.model import ModelSetup, score_output

DECODE, RESCORE = "decode", "rescore"
# The cache grows past 64 keys.
ROWS, PROMPT, NEW = 4, 58, 10


def check_decoding(matrix: Matrix, setup: ModelSetup, candidate: Candidate) -> tuple[Aggregates, ...]:
    """Enters the rows of `decode`, which is forced through given tokens, and `rescore`, which samples its own.

    The accuracy rows judge the cached pass in `decode`, and the whole one in `rescore`.
    """
    name, found = candidate.implementation, {}
    ctx = candidate.blocks[candidate.spec.layers[0].name].ctx
    weights = resident_weights(ctx, setup.weights, candidate.backend.device)

    def draw(number: int) -> None:
        for cell in (DECODE, RESCORE):
            place, first = RowKey(MODEL, cell), number == 0
            try:
                logged = replace(ctx, router=(log := _RoutingLog()))
                windows_BW, cached_BN, whole_BN = _both_ways(candidate, logged, weights, cell, setup.seed, number)
            except KernelError as error:
                detail = matrix.accuracy_row(place, "forward", name).error = f"the model raised in {cell}: {error}"
                if first:
                    matrix.enter_invariance(place, "forward", name, math.inf, detail)
                continue
            recorded, logits = {}, {}
            for layer, logits_BTE, experts_BTK in log.by_layer(candidate.spec, is_cached=cell == DECODE):
                recorded[layer], logits[layer] = {ROUTING: experts_BTK}, logits_BTE
                chosen = candidate.replay_trusted(*routing_call(candidate.site(layer), logits_BTE, experts_BTK))
                matrix.enter_call(RowKey("top_k", cell), implementation(ctx.ops, "top_k"), chosen)
            with torch.no_grad(), candidate.backend.full_precision():
                ids_BT, targets_BT = (t.to(setup.reference_device) for t in (windows_BW[:, :-1], windows_BW[:, 1:]))
                sides = setup.trusted(candidate, recorded)
                expected = [side.forward(ids_BT, targets_BT)[:, -NEW:].cpu() for side in sides]
            what, got_BN = ("with", cached_BN) if cell == DECODE else ("without", whole_BN)
            how = f"with gradients off and {what} a KV cache"
            matrix.enter(place, name, *score_output(f"model's output {how}", got_BN, *expected))
            for layer, logits_BTE in logits.items():
                right = (side.router_logits[layer].cpu() for side in sides)
                matrix.enter(place, name, *score_output(f"output of the router in {layer} {how}", logits_BTE, *right))
            if first:
                gap = difference(cached_BN, whole_BN, f"in {cell}, the cached pass", "the whole one")
                matrix.enter_invariance(place, "forward", name, gap.size, gap.message)
                found[cell] = aggregates(cell, whole_BN, cached_BN)

    matrix.draw_until_settled(draw)
    return tuple(found.values())


def _both_ways(
    candidate: Candidate, ctx: ComputeContext, weights: Tensors, cell: str, seed: int, draw: int
) -> tuple[Tensor, ...]:
    """The tokens, and the new ones' log-probabilities with a cache and without."""
    model, device = candidate.model, candidate.backend.device
    given_BW = Generator(seed, draw, cell).tokens(model.vocab_size, ROWS, PROMPT + NEW)
    choose = forced(given_BW[:, PROMPT:]) if cell == DECODE else sampler(1.0, seed + draw)
    with under_test(), torch.no_grad():
        decoded = decode(ctx, weights, given_BW[:, :PROMPT].to(device), NEW, choose)
        windows_BW = torch.cat((given_BW[:, :PROMPT], decoded.tokens_BN.cpu()), dim=1)
        x, targets_BT = windows_BW[:, :-1].to(device), windows_BW[:, 1:].to(device)
        side_inputs = {name: table.to(device) for name, table in candidate.spec.tables(x.shape[1]).items()}
        for block in candidate.spec.blocks.values():
            x = block.function(
                ctx, block.select(weights), *block.bind(x, side_inputs | {"targets": targets_BT}).values()
            )
        return windows_BW, decoded.logprobs_BN.cpu(), x[:, -NEW:].cpu()


class _RoutingLog(Router):
    """Keeps the choices of all layers, in the cached passes and then in the whole one."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Tensor, Tensor]] = []

    def __call__(self, ops: Ops, logits_BTE: Tensor, count: int) -> Tensor:
        self._calls.append((logits_BTE.cpu(), super().__call__(ops, logits_BTE, count).cpu()))
        return self.experts_BTK

    def by_layer(self, spec: ModelSpec, is_cached: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each layer with its logits and experts."""
        layers = [layer.name for layer in spec.layers if layer.is_routed]
        for index, layer in enumerate(layers):
            *cached, whole = self._calls[index :: len(layers)]
            logits, experts = zip(*cached if is_cached else [whole], strict=True)
            yield layer, torch.cat(logits, 1), torch.cat(experts, 1)

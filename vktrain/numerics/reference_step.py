"""The loss and gradient of micro-batches, from the config, the weights and the raw windows alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.data.layout import MicroBatch
from vktrain.data.sampler import Batch
from vktrain.distributed.world import World
from vktrain.model.families import model_spec
from vktrain.model.spec import BlockSpec, ComputeContext, ModelSpec
from vktrain.numerics.call import Tensors
from vktrain.numerics.call_site import replaying

_MOST_TOKENS_PER_CHUNK = 4096
# Beyond this, paging costs little and keeps the shadow's memory small.
_MOST_RESIDENT_BYTES = 1 << 29


def rows_per_chunk(seq_len: int, rows_per_pass: int) -> int:
    """The sequences that the reference takes at once: few, since elementary ops keep many intermediates."""
    return min(rows_per_pass, max(1, _MOST_TOKENS_PER_CHUNK // seq_len))


def chunks_of(batch: Batch, rows: int, world: World, device: torch.device) -> list[MicroBatch]:
    """This rank's part of the batch. It shares no code with the division that the engine is given."""
    windows_BW, weights_BT = torch.from_numpy(batch.windows_BW), torch.from_numpy(batch.weights_BT).double()
    parts = (windows_BW[:, :-1], windows_BW[:, 1:], (weights_BT / weights_BT.sum()).float())
    own = [part[world.rank :: world.size].contiguous().to(device) for part in parts]
    return [MicroBatch(*(part[at : at + rows] for part in own)) for at in range(0, len(own[0]), rows)]


def resident_bytes(spec: ModelSpec, rows: int, seq_len: int) -> int:
    """An estimate of what a resident FP32 pass needs: weights, gradients and every block's activations."""
    per_token = len(spec.layers) * spec.reference_elements(seq_len)[0] + 3 * spec.config.vocab_size
    return 4 * (2 * spec.parameter_count + rows * seq_len * per_token)


def is_small(spec: ModelSpec, rows: int, seq_len: int, free_bytes: int | None = None) -> bool:
    """Whether a pass may stay resident, even in FP64."""
    return 2 * resident_bytes(spec, rows, seq_len) <= min(free_bytes or _MOST_RESIDENT_BYTES, _MOST_RESIDENT_BYTES)


def paged_bytes(spec: ModelSpec, sequences: int, rows: int, seq_len: int, piece: int) -> int:
    """An estimate of what a paged FP32 pass needs, for chunks of `rows` sequences and pieces of `piece` elements."""
    boundaries = sequences * seq_len * spec.config.width * len(spec.blocks)
    return 4 * (boundaries + 4 * spec.largest_block + rows * seq_len * spec.reference_elements(0)[0] + 12 * piece)


def complete_gradients(block: BlockSpec, gradients: Tensors, tied: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The parameters' gradients that this block completes. That of a tied weight waits in `tied` for its owner's."""
    for key, weight in block.weights.items():
        name, gradient = block.parameter(key), gradients[key]
        if name in tied:
            gradient = gradient + tied.pop(name)
        if weight.tied_to:
            tied[name] = gradient
        else:
            yield name, gradient


class ReferenceStep:
    """One forward and backward pass of the reference or the control.

    Resident, it is plain autograd with all weights on `device`. Paged, the device holds one block at a
    time, with the activations between blocks; that costs a second forward pass. Both add
    the same terms in the same order, and so give the same bits.
    """

    def __init__(
        self,
        ctx: ComputeContext,
        weights: Mapping[str, Tensor],
        device: torch.device,
        paged: bool,
        recorded: Mapping[str, Tensors] | None = None,
    ) -> None:
        """`recorded` has, by block, the candidate's routing and quantization errors on the rows of all chunks."""
        #: Filled by `gradients`: for each chunk, its targets' log-probabilities.
        self.logprobs: list[Tensor] = []
        self._ctx, self._weights, self._device, self._paged = ctx, weights, device, paged
        self._spec = model_spec(ctx.config)
        self._blocks = list(self._spec.blocks.values())
        self._master = torch.promote_types(ctx.dtype, torch.float32)
        self._tables: dict[int, Tensors] = {}
        self._recorded = {} if recorded is None else recorded
        #: By layer, the experts that the first chunk's tokens went to, and the router's logits for them.
        self.routing: Tensors = {}
        self.router_logits: Tensors = {}

    def forward(self, ids_BT: Tensor, targets_BT: Tensor) -> Tensor:
        x, chunk = ids_BT, MicroBatch(ids_BT, targets_BT, torch.zeros_like(targets_BT, dtype=self._master))
        for block in self._blocks:
            x = self._run(block, self._load(block), x, chunk, 0)
        return x

    def gradients(self, chunks: list[MicroBatch], loss_scale: float = 1.0) -> Iterator[tuple[str, Tensor]]:
        """This rank's gradient of each parameter, from the head down. Paged, each is made as it is asked for."""
        tied: Tensors = {}
        chunks = [replace(chunk, weights_BT=chunk.weights_BT.to(self._master) * loss_scale) for chunk in chunks]
        for block, weights in (self._paged_pass if self._paged else self._resident_pass)(chunks):
            found = {key: torch.zeros_like(w) if w.grad is None else w.grad for key, w in weights.items()}
            yield from complete_gradients(block, found, tied)

    def _resident_pass(self, chunks: list[MicroBatch]) -> Iterator[tuple[BlockSpec, Tensors]]:
        loaded = {block.name: self._load(block) for block in self._blocks}
        for chunk, row in zip(chunks, _first_rows(chunks), strict=True):
            x = chunk.ids_BT
            for block in self._blocks:
                x = self._run(block, loaded[block.name], x, chunk, row)
            x.backward(-chunk.weights_BT)
            self.logprobs.append(x.detach())
        for block in reversed(self._blocks):
            yield block, loaded.pop(block.name)

    def _paged_pass(self, chunks: list[MicroBatch]) -> Iterator[tuple[BlockSpec, Tensors]]:
        boundaries = [[chunk.ids_BT for chunk in chunks]]
        with torch.no_grad():
            for block in self._blocks:
                weights = self._load(block)
                parts = zip(boundaries[-1], chunks, _first_rows(chunks), strict=True)
                boundaries.append([self._run(block, weights, x, chunk, row) for x, chunk, row in parts])
        self.logprobs = boundaries.pop()
        upstream = [-chunk.weights_BT for chunk in chunks]
        for block in reversed(self._blocks):
            weights = self._load(block)
            for index, (x, chunk, row) in enumerate(zip(boundaries.pop(), chunks, _first_rows(chunks), strict=True)):
                x.requires_grad_(x.is_floating_point())
                self._run(block, weights, x, chunk, row).backward(upstream[index].to(self._device))
                if x.grad is not None:
                    upstream[index] = x.grad
            yield block, weights

    def _load(self, block: BlockSpec) -> Tensors:
        return {
            key: self._weights[block.parameter(key)].to(self._device).to(self._master).detach().requires_grad_()
            for key in block.weights
        }

    def _run(self, block: BlockSpec, weights: Tensors, x: Tensor, chunk: MicroBatch, first_row: int) -> Tensor:
        config, length = self._ctx.config, chunk.targets_BT.shape[1]
        if length not in self._tables:
            tables = self._spec.reference_tables(length)
            self._tables[length] = {name: table.to(self._master).to(self._device) for name, table in tables.items()}
        side_inputs = self._tables[length] | {"targets": chunk.targets_BT, "token_weights": chunk.weights_BT}
        if config.mask_documents and config.end_of_document is not None:
            # A token's document is the number of ends before it. The model's own code for this is not used.
            ends_before_BT = F.pad(chunk.ids_BT[:, :-1].eq(config.end_of_document), (1, 0))
            side_inputs["segments"] = ends_before_BT.cumsum(dim=1).to(self._device)
        recorded = {name: t[first_row:][: len(x)] for name, t in self._recorded.get(block.name, {}).items()}
        ctx = replaying(self._ctx, block, recorded)
        result = block.function(ctx, weights, *block.bind(x.to(self._device), side_inputs).values())
        if ctx.router:
            self.routing.setdefault(block.name, ctx.router.experts_BTK)
            self.router_logits.setdefault(block.name, ctx.router.logits_BTE)
        return result


def _first_rows(chunks: list[MicroBatch]) -> list[int]:
    return list(accumulate((len(chunk.ids_BT) for chunk in chunks), initial=0))[:-1]


def weighted_sum(values: list[Tensor], chunks: list[MicroBatch], world: World) -> float:
    """The sum of `values` by token weight, over all ranks' tokens, in FP64 on the host."""
    terms = [(v.cpu().double() * chunk.weights_BT.cpu()).sum() for v, chunk in zip(values, chunks, strict=True)]
    return world.sum(sum(terms, torch.zeros((), dtype=torch.float64))).item()

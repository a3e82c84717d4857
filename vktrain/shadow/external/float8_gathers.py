"""`quantize` under FSDP2's float8 all-gather, where each rank quantizes its shard by a scale that all of them share."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vktrain.numerics.call import Call
from vktrain.numerics.metrics import largest
from vktrain.record.schema import Observation
from vktrain.shadow.external.fsdp import watch_gathers
from vktrain.shadow.external.internals import local, without_modes
from vktrain.shadow.external.loop import Loop, LoopCheck
from vktrain.shadow.external.product_check import ProductCheck
from vktrain.shadow.external.torchao_internals import TorchaoOp, numbers_of, values_and_scales
from vktrain.shadow.schedule import Due


@dataclass(frozen=True)
class _Rows:
    """Some rows of this rank's shard, what the gathered weight holds for them, and the shard's largest magnitude."""

    source: Tensor
    values: Tensor
    scales: Tensor
    amax: float


class Float8Gathers(LoopCheck):
    """Holds each rank's part of a gathered weight to the recipe. `replicas` shows that all ranks got the same."""

    subject = "the float8 all-gather"

    def __init__(self, loop: Loop, enter: Callable[[ProductCheck], list[Observation]]) -> None:
        super().__init__(loop)
        self._enter = enter
        self._due: Due | None = None
        self._names: list[str] = []
        self._rows: dict[str, _Rows] = {}

    def begin(self, due: Due) -> None:
        loop, self._due = self.loop, due
        names = (name for name, shard in loop.shards.items() if shard.is_gathered_in_float8)
        self._names = [name for name in names if due.wiring or loop.block_of(name) in due.blocks]

    def watch(self, hooks: ExitStack) -> None:
        hooks.enter_context(watch_gathers({name: self.loop.shards[name] for name in self._names}, self._record))

    def observe(self, updated: bool) -> list[Observation]:
        loop, check = self.loop, ProductCheck(self.loop.contract)
        ranks = loop.world.gather({name: rows.amax for name, rows in self._rows.items()})
        for name in self._names:
            where, part = name.rpartition(".")[0], f"the quantized gather of {name}"
            tops = [ranks[owner].get(name) for owner in loop.shards[name].owners]
            if None in tops:
                loop.coverage.miss(part, "it was not seen on every rank, or is also split by tensor parallelism")
                continue
            loop.coverage.checked.add(part)
            rows = self._rows[name]
            # One more row holds the element that has set the scale, on whichever rank it lies.
            amax = math.nan if any(map(math.isnan, tops)) else max(tops)
            top = amax and torch.finfo(rows.values.dtype).max
            x, out = (_with_row(*pair) for pair in ((rows.source, amax), (rows.values, top)))
            op = TorchaoOp("quantize", "out", "weight", numbers_of(out.dtype), "tensor")
            check.judge_quantizer(where, op, Call({"x": x}, (), {"out": out, "scales": rows.scales}))
        return self._enter(check)

    def forget(self) -> None:
        self._due, self._names, self._rows = None, [], {}

    def _record(self, names: list[str]) -> None:
        """Takes the step's first gather of each weight. A failure leaves a coverage gap, and training goes on."""
        due, loop = self._due, self.loop
        for name in (name for name in names if name not in self._rows and not loop.shards[name].record.is_dtensor):
            with suppress(Exception), without_modes(), loop.clock.charge(due.activity if due else "spot"):
                shard = loop.shards[name]
                values, scales = values_and_scales(shard.gathered)
                values = shard.piece(values)
                source = local(shard.master).reshape(values.shape)
                stride = max(1, min(len(source), source.numel() // loop.contract.sampling.replay_elements))
                rows = slice((due.number if due else 0) % stride, None, stride)
                kept = (t[rows].to(values.device, copy=True) for t in (source, values))
                self._rows[name] = _Rows(next(kept), next(kept), scales, largest(source) if source.numel() else 0.0)


def _with_row(matrix: Tensor, value: float) -> Tensor:
    return torch.cat((matrix.float(), torch.full((1, matrix.shape[1]), value, device=matrix.device))).to(matrix.dtype)

"""`replicas` in the user's loop: copies of a weight agree, and gathered weights are those that their owners hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.model.spec import split_parameter_name
from vktrain.record.schema import Observation
from vktrain.shadow.checks.replicas import agreement, agrees_with_majority, fingerprint_of
from vktrain.shadow.external import zero
from vktrain.shadow.external.fsdp import watch_gathers
from vktrain.shadow.external.internals import local, without_modes
from vktrain.shadow.external.loop import LoopCheck
from vktrain.shadow.external.parallelism import Parallelism, gather_or_raise, unknown_reason
from vktrain.shadow.external.placement import part_of
from vktrain.shadow.schedule import Due


class RankChecks(LoopCheck):
    subject = "the replicas"

    def __init__(self, ranks: Parallelism) -> None:
        super().__init__(ranks.loop)
        self._ranks = ranks
        self._names: list[str] = []
        self._activity = "spot"
        #: For each gathered weight, the fingerprints of what this rank computed with, and of its own shard of that.
        self._gathers: dict[str, Tensor] = {}

    def begin(self, due: Due) -> None:
        loop = self.loop
        self._ranks.refresh()
        self._activity = due.activity
        if loop.world.size > 1 or self._ranks.zero:
            weights = [name for name, weight in loop.weights.items() if not nn.parameter.is_lazy(weight)]
            self._names = [name for name in weights if due.wiring or loop.block_of(name) in due.blocks]

    def watch(self, hooks: ExitStack) -> None:
        loop = self.loop
        hooks.enter_context(watch_gathers({n: loop.shards[n] for n in self._names if n in loop.shards}, self._record))
        names = {id(w): name for name in self._names if zero.is_gathered_on_use(w := loop.weights[name])}
        for info in loop.modules if names else ():
            own = [names[id(weight)] for weight in info.module.parameters(recurse=False) if id(weight) in names]
            if own and not info.within_compiled:
                hooks.enter_context(info.module.register_forward_pre_hook(self._recorder_of(info.module, own)))

    def before_model(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        # ZeRO hands out the updated partitions after the user's optimizer has stepped, so this is where they show.
        if self._names and self._ranks.zero and not self._ranks.zero.is_stage_3:
            self._record(name for name in self._names if self._is_gathered(name))

    def observe(self, updated: bool) -> list[Observation]:
        ranks, world = self._ranks, self.loop.world
        descriptions, copies, gathers = zip(*gather_or_raise(world, partial(self._report, updated)), strict=True)
        if unknown_reason(descriptions) or (ranks.kind == "by hand" and not ranks.reduces_by_hand):
            return []
        agree = agrees_with_majority(copies, world.rank)
        return [*(_agreement(key.rpartition(" ")[0], it) for key, it in agree.items()), *self._observe_gathers(gathers)]

    def forget(self) -> None:
        self._names, self._gathers = [], {}

    def _is_gathered(self, name: str) -> bool:
        weight = self.loop.weights[name]
        return name in self.loop.shards or zero.is_partitioned(weight)

    def _recorder_of(self, module: nn.Module, names: list[str]) -> Any:
        def hook(called: nn.Module, arguments: object) -> None:
            if not torch.compiler.is_compiling() and called is module:
                self._record(names)

        return hook

    def _record(self, names: Iterable[str]) -> None:
        """Takes the step's first gather of each weight. A failure leaves a coverage gap, and training goes on."""
        for name in (name for name in names if name not in self._gathers):
            with suppress(Exception), without_modes(), self.loop.clock.charge(self._activity):
                if shard := self.loop.shards.get(name):
                    assert shard.gathered is not None
                    own = torch.zeros_like(used := local(shard.gathered))
                    # Whether the owner has quantized its shard rightly is a check of its own.
                    held = shard.piece(used) if shard.is_gathered_in_float8 else local(shard.master)
                    if held.numel():
                        shard.piece(own).copy_(held)
                else:
                    master = self._ranks.zero and self._ranks.zero.master(self.loop.weights[name])
                    assert master
                    used = local(self.loop.weights[name]).reshape(master.shape)
                    own = used.new_zeros(used.shape)
                    own.view(-1)[master.start : master.end] = master.values
                self._gathers[name] = torch.stack([fingerprint_of([used]), fingerprint_of([own])])

    def _observe_gathers(self, ranks: Sequence[Mapping[str, Any]]) -> Iterator[Observation]:
        """Ranks that all pass this gathered the same weights, and one that does not is the one at fault."""
        loop = self.loop
        for name in filter(self._is_gathered, self._names):
            shard = loop.shards.get(name)
            owned = [ranks[owner].get(name) for owner in (shard.owners if shard else range(loop.world.size))]
            if all(owned):
                loop.coverage.checked.add(f"the gather of {name}")
                right = sum(prints[1] for prints in owned if prints)
                says = "the gathered weights of {} are not those that the ranks' shards hold."
                yield _agreement(name, (right - ranks[loop.world.rank][name][0]) % 2**64 == 0, "all-gather", says)
            elif any(owned) or not shard or shard.group.is_unsharded or shard.master.grad is not None:
                why = "it was not seen within shadow.step() on every rank"
                loop.coverage.miss(f"the gather of {name}", why, idle=not shard and not any(owned))

    def _report(self, updated: bool) -> tuple[object, dict[str, int], dict[str, list[int]]]:
        """The fingerprints of what other ranks hold too, by weight and part, and of the gathers."""
        loop, copies = self.loop, {}
        self._ranks.refresh()
        for name in self._names if updated or loop.shards else ():
            weight, shard = loop.weights[name], loop.shards.get(name)
            if len(shard.owners) < loop.world.size if shard else not (loop.shards or self._is_gathered(name)):
                copies[f"{name} {part_of(weight)}"] = int(fingerprint_of([local(weight)]))
        return self._ranks.describe(), copies, {name: prints.tolist() for name, prints in self._gathers.items()}


def _agreement(name: str, agrees: bool, op: str | None = None, says: str = "") -> Observation:
    where, key = split_parameter_name(name)
    return agreement(where or "the model", agrees, key, op, says.format(where or "the model"))

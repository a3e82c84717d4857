"""`reduce`: do the micro-batches and ranks add up to the consumed gradient? `replicas`: do the ranks still agree?"""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from vktrain.distributed.shard import is_sharded
from vktrain.model.spec import split_parameter_name
from vktrain.numerics.metrics import measure
from vktrain.optim.protocol import Update
from vktrain.record.schema import Observation
from vktrain.shadow.checks.replicas import agreement, agrees_with_majority, fingerprint_of
from vktrain.shadow.checks.sums import RunningSum, sum_over_ranks
from vktrain.shadow.native.check import Check, Round
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.sample import ElementSample


class SumCheck(Check):
    """Sums sampled elements of every backward pass's own gradient again, and compares the engine's sum with that."""

    def __init__(self, context: ShadowContext) -> None:
        super().__init__(context)
        is_reduced = context.world.size > 1 or is_sharded(context.engine.masters())
        #: The check and op that it reports as. On one rank, a wrong sum is a fault of the step's wiring.
        self.names: tuple[str, str | None] = ("reduce", None) if is_reduced else ("step", "accumulation")
        self._samples: dict[str, ElementSample] = {}
        self._sums: dict[str, RunningSum] = {}

    def before_step(self, due: Round, hooks: ExitStack) -> None:
        engine, device = self.context.engine, self.context.backend.device
        self._samples = {name: due.sample(shape) for name, shape in due.own(engine.model.spec.parameter_shapes).items()}
        self._sums = {name: RunningSum(len(sample), device) for name, sample in self._samples.items()}
        hooks.enter_context(engine.watch_own_gradients(partial(self._add, due.activity)))

    def before_update(self, due: Round, loss: Tensor) -> list[Observation]:
        if not self._sums:
            return []
        consumed, world = self.context.engine.gradients(), self.context.world
        references = sum_over_ranks([own.exact for own in self._sums.values()], world)
        controls = sum_over_ranks([own.rounded for own in self._sums.values()], world)
        observations = []
        for (name, sample), reference, control in zip(self._samples.items(), references, controls, strict=True):
            # The control stands in for the other ranks' shards, so that a fault in one is placed on its rank.
            got, span = control.clone(), sample.span(consumed[name])
            got[span] = sample.of(consumed[name]).cpu()
            if span.stop > span.start:
                figures = measure(got, reference, control)
                (check, op), (block, key) = self.names, split_parameter_name(name)
                observations.append(Observation(check, op, "backward", block, key, figures))
        return observations

    def forget(self) -> None:
        self._samples, self._sums = {}, {}

    def _add(self, activity: str, name: str, gradient: Tensor) -> None:
        if name in self._sums:
            with self.context.clock.charge(activity):
                self._sums[name].add(self._samples[name].of(gradient))


class ReplicasCheck(Check):
    """Compares all of the ranks' weights by fingerprint."""

    def after_step(self, due: Round, update: Update) -> list[Observation]:
        return self.compare()

    def compare(self) -> list[Observation]:
        blocks = self.context.engine.model.blocks
        prints = torch.stack([fingerprint_of(block.parameters()) for block in blocks.values()]).tolist()
        world = self.context.world
        agree = agrees_with_majority(world.gather(dict(zip(blocks, prints, strict=True))), world.rank)
        return [agreement(block, agrees) for block, agrees in agree.items()]


class GatherCheck(Check):
    """The replicas check under sharding: the weights that each rank's blocks used, against an independent gather.

    An engine may gather for each pass and each direction, or keep what it has gathered. So it looks both ways in the
    first pass, the last, and the round's own.
    """

    def __init__(self, context: ShadowContext) -> None:
        super().__init__(context)
        #: By block and weight: the dtype that it was gathered in, and its fingerprint at each use.
        self._used: dict[tuple[str, str], tuple[torch.dtype, list[Tensor]]] = {}
        self._passes = 0

    def before_step(self, due: Round, hooks: ExitStack) -> None:
        model = self.context.engine.model
        hooks.enter_context(model.register_forward_pre_hook(self._count_pass))
        for name in due.blocks:
            hooks.enter_context(model.blocks[name].register_forward_pre_hook(partial(self._watch, name, due, hooks)))

    def before_update(self, due: Round, loss: Tensor) -> list[Observation]:
        engine, observations = self.context.engine, []
        for name in due.blocks:
            matches = []
            for key, weight in engine.model.spec.blocks[name].select(engine.weights()).items():
                dtype, used = self._used[name, key]
                matches.append(torch.stack(used) == fingerprint_of([weight.to(dtype)]))
            observations.append(agreement(name, bool(torch.cat(matches).all())))
        return observations

    def forget(self) -> None:
        self._used, self._passes = {}, 0

    def _count_pass(self, model: nn.Module, inputs: object) -> None:
        self._passes += 1

    def _watch(self, name: str, due: Round, hooks: ExitStack, block: nn.Module, inputs: object) -> None:
        for key, weight in block.named_parameters():
            note = partial(self._note, (name, key), due, weight)
            note()
            if self._passes == 1:
                # When its gradient arrives, a weight is still as the backward pass has read it.
                hooks.enter_context(weight.register_hook(note))

    def _note(self, place: tuple[str, str], due: Round, weight: Tensor, *gradient: Tensor) -> None:
        # ZeRO-3 may have let a tied weight go before the last term of its gradient arrives.
        if self._passes in (1, due.micro_batch + 1, len(due.step.micro_batches)) and weight.numel():
            with self.context.clock.charge(due.activity):
                self._used.setdefault(place, (weight.dtype, []))[1].append(fingerprint_of([weight]))

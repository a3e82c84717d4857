"""One checked step: what is recorded while it runs, and what is observed once it has ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from vktrain.engine.world import World
from vktrain.shadow.call import Tensors
from vktrain.shadow.checks.base import place_of
from vktrain.shadow.checks.ranks import replica_observations
from vktrain.shadow.contract import Contract
from vktrain.shadow.figures import Observation
from vktrain.shadow.foreign.backward import watch_backward
from vktrain.shadow.foreign.gaps import Gap, Gaps
from vktrain.shadow.foreign.judge import Judge
from vktrain.shadow.foreign.memory import Sweep, wide_bytes
from vktrain.shadow.foreign.modules import is_sharded, parts_of, state_of, weights_of
from vktrain.shadow.foreign.recorder import Recorder
from vktrain.shadow.foreign.reduction import Reduction, lossy_because, unlike_replicas_because
from vktrain.shadow.foreign.structure import CannotCheckError, uncompiled
from vktrain.shadow.foreign.updates import Update, unknown_because

# In FP32 copies of a weight: itself, its gradient and two moments; with ranks, two passes' own and reduced gradients.
_COPIES_ALONE, _COPIES_WITH_RANKS = 4, 10


@dataclass(frozen=True)
class Watched:
    """What all of a run's rounds share."""

    model: nn.Module
    optimizer: Optimizer
    reference: nn.Module | None
    world: World
    contract: Contract
    gaps: Gaps
    calls: Sweep
    weights: Sweep


class Round:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        #: Whether the update changed the weights enough to be judged, as far as is known.
        self.moved = False
        #: The kinds of product that the controls computed in TF32.
        self.used_tf32: set[str] = set()
        watched.calls.begin_step()
        watched.weights.begin_step()
        self._sharded = is_sharded(watched.model)
        self._recorder = Recorder([] if self._sharded else parts_of(watched.model), watched.calls, watched.gaps)
        self._weights = {} if self._sharded else weights_of(watched.model)
        self._due = self._take_turns()
        self._reduction = Reduction(self._due if watched.world.size > 1 else {})
        self._with_gradient: set[int] = set()
        self._overflowed = False
        self._updates: dict[str, tuple[Update, torch.Tensor]] = {}
        self._observations: list[Observation] = []

    @property
    def precision(self) -> str | None:
        """The narrowest that any module used."""
        names = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
        return next((name for dtype, name in names.items() if dtype in self._recorder.dtypes), None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._recorder.watching(), watch_backward(self._recorder.see, self._around_backward):
            yield

    def was_dropped(self) -> bool:
        """Whether the loop has thrown away a gradient that was not finite, with no update."""
        return self._overflowed and self._gradients_are_finite()

    def is_poisoned(self) -> bool:
        """Whether there is a NaN or infinity that a loss scale, finding its level, does not explain."""
        calls = [recording.tap.call for recording in self._recorder.recordings.values()]
        if any(output.isnan().any() for call in calls for output in call.outputs.values()):
            return True
        return self._overflowed and self.precision != "fp16"

    def before_update(self) -> None:
        optimizer, gaps = self._watched.optimizer, self._watched.gaps
        if self._sharded:
            return
        if why := unknown_because(optimizer):
            gaps.miss("the update", Gap(why))
            return
        groups = {id(weight): group for group in optimizer.param_groups for weight in group["params"]}
        for name, weight in self._due.items():
            if weight.grad is None:
                continue
            if id(weight) in groups:
                self._updates[name] = Update.before(optimizer, groups[id(weight)], weight), weight
            else:
                gaps.miss(f"the update of {name}", Gap("it has a gradient, but is not in this optimizer"))
        if groups.keys() - set(map(id, self._weights.values())):
            gaps.miss("the update of other parameters", Gap("they are in the optimizer, but not in the model"))

    def after_update(self) -> None:
        watched = self._watched
        self.moved = not self._updates and any(group.get("lr") != 0 for group in watched.optimizer.param_groups)
        for name, (update, weight) in self._updates.items():
            observations = update.observations(name, watched.optimizer, weight)
            self._observations += observations
            change = observations[0].figures
            stands_out = change.norm > 0 and change.control_error < watched.contract.uninformative_error.value
            self.moved = self.moved or (stands_out and not update.blank_because())
        # In BF16 some weights never move, and that is the precision's doing. If none does, the step was too small.
        lost = None if self.moved else "it was lost in the rounding of the weight"
        for name, (update, _) in self._updates.items():
            watched.gaps.checked.add(f"the update of {name}")
            watched.gaps.blanks.enter(f"the update of {name}", "weight", update.blank_because() or lost)
        self._updates = {}

    def observe(self, updated: bool) -> list[Observation]:
        """All ranks call this together. A step with no update may have been cut short before its reduction."""
        watched = self._watched
        if self._overflowed:
            watched.gaps.miss("the gradient", Gap("at a checked step it was NaN or infinite"))
        if self._sharded:
            watched.gaps.miss("the model", Gap("its parameters are sharded, and no rank has a whole one to replay"))
        return [*self._observe_calls(), *self._observations, *(self._observe_ranks() if updated else [])]

    def discard(self) -> None:
        while self._recorder.recordings:
            self._recorder.recordings.popitem()[1].tap.close()

    def _take_turns(self) -> Tensors:
        """The same weights on every rank."""
        watched, due = self._watched, {}
        copies = _COPIES_WITH_RANKS if watched.world.size > 1 else _COPIES_ALONE
        for name, weight in self._weights.items():
            if not weight.requires_grad or nn.parameter.is_lazy(weight):
                continue
            # A weight cannot be split, so one that exceeds the allowance has a step to itself.
            if watched.weights.take(name, min(copies * wide_bytes([weight]), watched.weights.allowed)):
                due[name] = weight
        return due

    @contextmanager
    def _around_backward(self) -> Iterator[None]:
        with self._reduction.around_backward():
            yield
        self._with_gradient |= {id(weight) for weight in self._weights.values() if weight.grad is not None}
        self._overflowed = not self._gradients_are_finite()

    def _gradients_are_finite(self) -> bool:
        return all(w.grad.to_dense().isfinite().all() for w in self._weights.values() if w.grad is not None)

    def _observe_calls(self) -> Iterator[Observation]:
        watched, recordings = self._watched, self._recorder.recordings
        trusted = None if watched.reference is None else {p.path: p.module for p in parts_of(watched.reference)}
        live = set(map(id, state_of(watched.model).values()))
        judge = Judge(watched.contract, trusted, live, watched.calls.allowed, self.used_tf32)
        while recordings:
            name = next(iter(recordings))
            recording = recordings.pop(name)
            call = recording.tap.close()
            why = recording.tap.forward_only
            try:
                yield from judge.observe(recording, call)
                watched.gaps.blanks.enter_call(name, call)
            except CannotCheckError as error:
                why = str(error)
            if why:
                watched.gaps.miss(name, Gap(why, recording.within))
            else:
                watched.gaps.checked.add(name)
        self._recorder.explain_the_rest(self._with_gradient)

    def _observe_ranks(self) -> list[Observation]:
        watched, world = self._watched, self._watched.world
        if world.size == 1 or self._sharded:
            return []
        outer = uncompiled(watched.model)
        ddp = outer if isinstance(outer, DistributedDataParallel) else self._recorder.ddp
        if why := next(filter(None, world.gather(unlike_replicas_because(ddp, world))), None):
            watched.gaps.miss("the reduction and the replicas", Gap(why))
            return []
        owners: dict[str, Tensors] = {}
        for name, weight in self._weights.items():
            owners.setdefault(place_of(name)[0] or "the model", {})[name] = weight
        replicas = replica_observations(owners, world)
        if ddp and (why := lossy_because(ddp)):
            watched.gaps.miss("the reduction", Gap(why))
            return replicas
        return [*self._reduction.observations(world), *replicas]

"""Runs the rounds of checks that the schedule asks for in the user's loop, and hands their results to the driver."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from vktrain.config.parse import parse_as
from vktrain.distributed.world import World
from vktrain.engine.clock import Clock
from vktrain.errors import VktrainError, describe, listing
from vktrain.numerics.call import HOST
from vktrain.numerics.contract import load_contract
from vktrain.record.files import plain
from vktrain.record.schema import Alarm, Observation, ShadowSummary
from vktrain.shadow.driver import Driver
from vktrain.shadow.external import fsdp, internals
from vktrain.shadow.external.calls import CallsCheck
from vktrain.shadow.external.coverage import CoverageTracker, VacuousComparisons
from vktrain.shadow.external.detector import ModuleDetector
from vktrain.shadow.external.float8_gathers import Float8Gathers
from vktrain.shadow.external.gradients import gradient_checks
from vktrain.shadow.external.hooks import BackwardGraph
from vktrain.shadow.external.loop import Loop, LoopCheck
from vktrain.shadow.external.modules import (
    blocks_of,
    modules_of,
    require_same_weights,
    shared_classes,
    unwrap,
    weights_of,
)
from vktrain.shadow.external.options import Options
from vktrain.shadow.external.run_writer import RunWriter
from vktrain.shadow.external.updates import UpdatesCheck
from vktrain.shadow.schedule import Due, ScheduleInputs

log = logging.getLogger(__name__)

_NOTICEABLE_SECONDS = 300


class LoopRounds:
    """The adapter between the driver and the checks of a loop."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], options: Options) -> None:
        if not isinstance(model, nn.Module):
            raise VktrainError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        optimizers, reference, weights = inner_optimizers(optimizer), options.reference, weights_of(model)
        with suppress(fsdp.NotCoveredError):
            if fsdp.shards_of(model, weights) is not None and reference is not None:
                require_same_weights(model, reference)
        world, contract, modules = _world(), load_contract(), modules_of(model)
        device = next((weight.device for weight in weights.values() if not weight.is_meta), HOST)
        clock = Clock(lambda: None if device == HOST else torch.get_device_module(device.type).synchronize())
        self.detector = ModuleDetector(
            contract, world, reference is not None and unwrap(reference) is not unwrap(model)
        )
        coverage, blocks = CoverageTracker(VacuousComparisons(contract.external)), blocks_of(modules)
        self.loop = Loop(model, optimizers, reference, world, contract, clock, coverage, blocks, self.detector.remark)
        self.loop.refresh()
        if (
            reference is not None
            and unwrap(reference) is not unwrap(model)
            and (shared := shared_classes(model, reference))
        ):
            self.detector.qualify(f"The reference shares {listing(shared, 2)} with the model, and so any patch of them")
        #: What the loop calls: the model, or torch.compile's wrapper around it.
        self.entry = modules[0].entry
        self.writer = RunWriter(options, self.loop)
        self.calls = CallsCheck(self.loop, lambda: self.driver.schedule.affords_replay, self.writer.directory)
        self._checks: list[LoopCheck] = [
            self.calls,
            Float8Gathers(self.loop, self.calls.enter_products),
            *gradient_checks(self.loop),
            UpdatesCheck(self.loop),
        ]
        size = sum(weight.numel() for weight in weights.values() if not nn.parameter.is_lazy(weight))
        # The batch is not known yet, so a small one is assumed.
        flops = 6.0 * max(*world.gather(size), 1) * contract.sampling.spot_tokens
        plan = ScheduleInputs(blocks, flops, options.every, options.budget)
        self.driver: Driver = Driver(
            self.detector, plan, world, clock, self.writer.directory, self.calls.attachment, self.loop.block_of
        )
        self.due: Due | None = None
        self._options = options
        self._broken: set[LoopCheck] = set()
        self._waiting: set[str] = set()
        self._not_yet_recorded = set(blocks)
        self._summary: ShadowSummary | None = None
        self._restore_alarms()
        self._is_inert = True
        with self.guarded("the model"):
            internals.require_all()
            self._is_inert = False

    @property
    def is_checking(self) -> bool:
        """Whether this rank has something to judge at the end of the step."""
        return self.due is not None or bool(self.calls.new_layouts)

    def resume(self, counted: int | None) -> int:
        """Starts after the loop's count, or the optimizers', or the last logged step. Returns that step."""
        counts = self.loop.world.gather(self.counted_steps() if counted is None else counted)
        step: int = max(counts) or self.writer.summary.steps
        self.writer.start_after(step)
        self.loop.clock.reset("training")
        return step

    def counted_steps(self) -> int:
        """The steps that the optimizers' state has seen, as after a checkpoint was loaded."""
        holders = [held for each in self.loop.optimizers for held in (*each.param_groups, *each.state.values())]
        counts = [held.get("step") for held in holders if isinstance(held, dict)]
        counts = [internals.local(count).max().item() if isinstance(count, Tensor) else count for count in counts]
        return int(max((count for count in counts if isinstance(count, int | float) and count < math.inf), default=0))

    def begin(self, step: int) -> None:
        due = None if self._is_inert else self.driver.schedule.due_at(step, fitting=self._fitting)
        # The sequences of a batch need not be independent here, so a sweep takes them all.
        self.due = replace(due, is_spot=False) if due and due.wiring else due
        if due := self.due:
            with self.guarded("the model"):
                self.loop.refresh()
            self.tell(lambda check: check.begin(due))

    def begin_again(self) -> None:
        """Drops what this rank has recorded of the step, and records it anew."""
        due = self.due
        self.forget()
        self.due = due
        if due:
            self.tell(lambda check: check.begin(due))

    def watch(self, hooks: ExitStack) -> None:
        self.tell(lambda check: check.watch(hooks))

    def on_graph(self, graph: BackwardGraph) -> None:
        with self.guarded(self.calls.subject):
            self.calls.on_graph(graph)

    def tell(self, event: Callable[[LoopCheck], object], always: bool = False) -> None:
        """Gives an event to each check that is at work in this step."""
        with self.loop.clock.charge(self.due.activity if self.due else "invariants"):
            for check in self._checks if self.due or always else [self.calls]:
                if check not in self._broken and not self._is_inert:
                    with self.guarded(check.subject, check):
                        event(check)

    @contextmanager
    def guarded(self, subject: str, check: LoopCheck | None = None) -> Iterator[None]:
        """Turns an error of the shadow's own into a gap in its coverage."""
        try:
            yield
        except Exception as error:
            why = f"its check broke on torch {torch.__version__} ({describe(error).splitlines()[0]})"
            self.loop.coverage.break_off(subject, why)
            self._broken |= {check} if check else set()
            self._summary = None

    def judge(self, step: int, updated: bool, overflowed: bool) -> None:
        """Judges the step that has ended. A collective."""
        loop, schedule, own = self.loop, self.driver.schedule, list[Observation]()
        admitted, new_layouts = zip(
            *loop.world.gather([sorted(self.calls.admitted), len(self.calls.new_layouts)]), strict=True
        )
        due = self.due
        # A new layout makes a replay of a spot check, and of a step in which only the calls were recorded.
        if not due or (due.is_spot and any(new_layouts)):
            blocks = tuple(block for block in loop.blocks if any(block in of_rank for of_rank in admitted))
            due = Due(step, blocks or (loop.blocks[0],), self.detector.history.rounds)
        with loop.clock.pause_for(due.activity), _outside_the_loops_modes(self.writer.device):
            if overflowed:
                loop.coverage.miss("the gradient", "at a checked step it was NaN or infinite")
            for check in self._checks if self.due else [self.calls]:
                if not any(loop.world.gather(check in self._broken)):
                    with self.guarded(check.subject):
                        own += check.observe(updated)
            deferred = {block for blocks in loop.world.gather(self.calls.deferred) for block in blocks}
            done = replace(due, blocks=tuple(block for block in due.blocks if block not in deferred) or due.blocks[:1])
            right = [f"{seen.check} {seen.where}" for seen in own] + ["step model"] * due.wiring
            right = [name for names in loop.world.gather(sorted(set(right))) for name in names]
            observations = self.driver.judge(done, own, right)
            if not due.is_spot:
                self._waiting, self._not_yet_recorded = deferred, self._not_yet_recorded - set(done.blocks)
                schedule.request([block for block in due.blocks if block in deferred])
                vacuous = any(loop.world.gather(loop.coverage.vacuous.end_step(loop.moved, not deferred)))
                if vacuous and not self.detector.failed:
                    schedule.request(wiring=True)
            self.detector.share(loop.coverage)
        self.driver.follow_up(done, observations)
        if self._options.every and step % self._options.every == 0 and step > 2:
            self._note_cost()
        self._summary = None

    def postpone(self) -> None:
        if self.due:
            self.driver.postpone(self.due)

    def forget(self) -> None:
        for check in self._checks:
            with self.guarded(check.subject):
                check.forget()
        self.due, self._broken = None, set()

    def close(self) -> None:
        for check in self._checks:
            check.close()

    def summary(self) -> ShadowSummary:
        """The verdict so far."""
        return self.detector.conclude(self.driver, self.loop, bool(self._not_yet_recorded))

    def recent_summary(self) -> ShadowSummary:
        """The verdict of the last round, with the counts as they are now. It costs next to nothing."""
        self._summary = self._summary or self.summary()
        return replace(self._summary, depths=self.driver.counter.depths(), overhead=self.driver.overhead())

    def _note_cost(self) -> None:
        """Tells the user if `every` has cost minutes, and far more than the budget. A collective."""
        is_dear = (
            self.loop.clock.read("replay") > _NOTICEABLE_SECONDS and self.driver.overhead() > 2 * self._options.budget
        )
        if any(self.loop.world.gather(is_dear)):
            self.loop.note(
                "every", f"every={self._options.every} costs far more than the budget. every=None keeps to it."
            )

    def _restore_alarms(self) -> None:
        """Takes over the findings of earlier launches from rank 0, since the other ranks may not see its folder."""
        world, history = self.loop.world, self.detector.history
        with world.propagate_errors():
            if world.is_main_process:
                self.driver.restore_alarms()
        alarms, history.notes = world.gather(plain([history.alarms, history.notes]))[0]
        history.alarms = {key: parse_as(Alarm, alarm) for key, alarm in alarms.items()}
        if history.alarms and world.is_main_process:
            log.warning("%s", history.notes["earlier"])

    def _fitting(self, queue: Sequence[str]) -> tuple[str, ...]:
        """The blocks that found no room in the last step have the next to themselves."""
        return tuple(queue[: max((at + 1 for at, block in enumerate(queue) if block in self._waiting), default=None)])


def weight_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    """The identities of the weights that these optimizers train."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}


def inner_optimizers(given: object) -> list[Optimizer]:
    """The optimizers that do the work. Accelerate and DeepSpeed wrap them, and hooks belong on these."""
    found = []
    for optimizer in given if isinstance(given, list | tuple) and given else [given]:
        wrapper = optimizer
        while (inner := getattr(wrapper, "optimizer", None)) is not None and inner is not wrapper:
            wrapper, optimizer = inner, inner if isinstance(inner, Optimizer) else optimizer
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise VktrainError(f"optimizer must be a torch.optim.Optimizer, or a list of them, not {kind}.")
        found.append(optimizer)
    return list(dict.fromkeys(found))


@contextmanager
def _outside_the_loops_modes(device: torch.device) -> Iterator[None]:
    """A step may end within the loop's `autocast` or `no_grad`, which must not apply to the checks."""
    with torch.enable_grad(), internals.without_modes(), ExitStack() as stack:
        for kind in {HOST.type, device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _world() -> World:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return World()
    return World(dist.get_rank(), dist.get_world_size(), group=dist.new_group(backend="gloo"))

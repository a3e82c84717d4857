"""The shadow of a vktrain run: watches each step at the depth that is due, and keeps the verdict."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vktrain.backend.invariant import InvariantOps
from vktrain.backend.provenance import provenance
from vktrain.config.parse import parse_as
from vktrain.distributed.shard import is_sharded
from vktrain.engine.observer import Observer, State, Step
from vktrain.numerics.capsule import Capsule, Origin, free_capsule_path, save_capsule
from vktrain.numerics.contract import load_contract
from vktrain.numerics.detector import Detector, History
from vktrain.numerics.locate import describe_call
from vktrain.numerics.messages import RERUN
from vktrain.optim.protocol import Update
from vktrain.record.directory import RunDirectory
from vktrain.record.files import plain
from vktrain.record.schema import ErrorMetrics, Evaluation, Finding, Observation, ShadowSummary, Summary
from vktrain.shadow.driver import Driver
from vktrain.shadow.native.calls import CallCheck
from vktrain.shadow.native.check import Check, Round
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.native.coverage import CoverageKeeper
from vktrain.shadow.native.model import StepCheck, check_evaluation
from vktrain.shadow.native.monitor import Monitor
from vktrain.shadow.native.ranks import GatherCheck, ReplicasCheck, SumCheck
from vktrain.shadow.native.rounds import RoundChooser, schedule_inputs
from vktrain.shadow.native.update import UpdateCheck
from vktrain.shadow.result_logger import Attachment


class ShadowObserver(Observer):
    """The shadow of vktrain's own model. `start` is the step that this launch continues after."""

    state_key = "shadow"

    def __init__(self, context: ShadowContext, directory: RunDirectory, start: int) -> None:
        blocks = context.engine.model.spec.blocks
        self.detector = Detector(load_contract(), {name: block.kind for name, block in blocks.items()})
        self._context, self._directory, self._start = context, directory, start
        self._driver = Driver(
            self.detector, schedule_inputs(context), context.world, context.clock, directory, self._attachment
        )
        self._calls, self._wiring, sums = CallCheck(context), StepCheck(context), SumCheck(context)
        is_split = is_sharded(context.engine.masters())
        self._replicas = ReplicasCheck(context) if context.world.size > 1 and not is_split else None
        self._checks: list[Check] = [self._calls, self._wiring, sums, UpdateCheck(context)]
        self._checks += [GatherCheck(context)] if is_split else [self._replicas] if self._replicas else []
        self._monitor, self._schedule = Monitor(context, self.detector), self._driver.schedule
        self._rounds = RoundChooser(context, self._schedule)
        self._coverage = CoverageKeeper(context, self._driver, among_ranks=sums.names[0] == "reduce")
        self._round: Round | None = None
        self._last_step: Step | None = None
        self._is_live, self._rerunning, self._wholly_checked = True, False, 0
        self._hooks = ExitStack()
        self._observations: list[Observation] = []
        self._capsules: dict[object, Path] = {}

    def on_start(self) -> None:
        config, detector = self._context.config, self.detector
        if self._start and not detector.history.setup:
            detector.note("late start", f"The first {self._start} steps were trained with the shadow off.")
        if config.exact and type(self._context.backend.invariant_ops()) is InvariantOps:
            detector.note("exact", "exact=true trained on portable ops, so the backend's own kernels were not checked.")
        layers = "compiled" if config.compile else "eager"
        detector.continue_on(f"{config.backend} x {self._context.world.size}, {config.engine.name}, {layers}")
        # alarms.json has what was found after the checkpoint. The checkpoint's own copy is sealed with the weights,
        # so that losing that file cannot turn a failure into a pass.
        self._driver.restore_alarms()

    def before_step(self, step: Step) -> None:
        self._round, self._last_step = self._rounds.round_at(step), step
        # The loop hears of a NaN one step late, and that extra step belongs to no run.
        self._is_live = not (self._round and self._context.engine.optimizer.halted) or self._rerunning
        with self._context.clock.charge("invariants"):
            self._monitor.watch(step.number, self._hooks)
        if self._round and self._is_live:
            with self._pause(self._round):
                for check in self._checks:
                    check.before_step(self._round, self._hooks)

    def before_update(self, step: Step, loss: Tensor) -> None:
        self._hooks.close()
        if not self._is_live:
            self._round = None
            return
        with self._context.clock.charge("invariants"):
            self._read_monitor()
            self._monitor.start(step.number)
        if due := self._round:
            with self._pause(due):
                if self._scaler_will_skip(loss):
                    self._postpone(due, loss)
                else:
                    self._observations = [seen for check in self._checks for seen in check.before_update(due, loss)]

    def after_step(self, step: Step, loss: Tensor, update: Update) -> None:
        if self._is_live and not self._rerunning:
            self._driver.counter.count_step(step.number)
        if due := self._round:
            with self._pause(due):
                self._finish(due, [seen for check in self._checks for seen in check.after_step(due, update)])
        if self._rerunning and loss.isfinite() and update.grad_norm.isfinite() and not self.detector.failed:
            broken = ErrorMetrics("broken")
            seen = Observation("invariants", None, None, "model", RERUN, broken, step=step.number)
            self._driver.enter(step.number, [seen], is_spot=True)

    def before_checkpoint(self, step: int) -> None:
        """Compares the replicas. Each rank writes a part of a checkpoint, so a resume would erase an unseen drift."""
        with self._context.clock.pause_for("invariants"):
            self._read_monitor()
            if self._replicas and self._wholly_checked != step:
                self._driver.enter(step, self._replicas.compare(), is_spot=True)
                self.wants_stop = self._stops_on_failure()

    def on_end(self, step: int) -> None:
        """Runs the last batch again, without an update, for the replays that a cheaper depth has just called for."""
        self._read_monitor()
        for _ in self._context.engine.model.blocks:
            if not (self._last_step and self._schedule.is_called) or self.detector.failed:
                return
            self._rerunning = True
            self.before_step(self._last_step)
            self.before_update(self._last_step, self._context.engine.accumulate(self._last_step.micro_batches))
            if not (due := self._round):
                break
            with self._pause(due):
                self._finish(due, [])
        self._coverage.is_owed_a_replay = self._schedule.is_called

    def on_divergence(self, step: int) -> bool:
        self._rerunning = self._wholly_checked != step
        if self._rerunning:
            self._schedule.request(wiring=True)
        return self._rerunning

    def on_evaluation(self, evaluation: Evaluation) -> Evaluation:
        with self._context.clock.pause_for("replay"):
            self._driver.enter(evaluation.step, check_evaluation(self._context), is_spot=False)
        return evaluation

    def last_good_step(self) -> int | None:
        history = self.detector.history
        if cause := self.detector.cause:
            # The cause may have been named some steps after a symptom showed.
            return min(cause.last_right, *(alarm.step - 1 for alarm in history.alarms.values()))
        # A fault may have begun in any block since its last check.
        return min(history.right_at.get(f"op {block}", 0) for block in self._context.engine.model.blocks)

    def summarize(self, summary: Summary, caveats: Sequence[str]) -> Summary:
        stopped = self.wants_stop and not summary.error
        return replace(summary, status="failed" if stopped else summary.status, shadow=self.summary(caveats))

    def summary(self, caveats: Sequence[str] = ()) -> ShadowSummary:
        return self._coverage.summary(caveats)

    def state(self) -> State:
        return State(values=plain(self.detector.history))

    def restore(self, values: dict[str, Any]) -> None:
        self.detector.history = parse_as(History, values)
        self._coverage.migrate()

    def _pause(self, due: Round) -> AbstractContextManager[None]:
        return self._context.clock.pause_for(due.activity)

    def _read_monitor(self) -> None:
        self._schedule.call(self._monitor.read())
        self._judge_tiles()

    def _judge_tiles(self) -> None:
        """Has the host judge the tiles of quantized products, if one looked wrong. A gross error needs no replay."""
        step, self._monitor.wrong_products_at = self._monitor.wrong_products_at, None
        if step is not None and not self.detector.failed:
            wrong = self._driver.enter(step, self._monitor.products.judge(step), is_spot=True)
            self._schedule.call(list(dict.fromkeys(seen.where for seen in wrong)))
            self._capsules = {}

    def _finish(self, due: Round, of_update: list[Observation]) -> None:
        """Enters a round's observations, and decides what they call for."""
        detector, driver, world = self.detector, self._driver, self._context.world
        suspects = self._monitor.read()
        not_run = {part for parts in world.gather(self._calls.not_run + self._wiring.not_run) for part in parts}
        right = self._coverage.found_right(due, not_run)
        observations = driver.judge(due, self._observations + of_update, right, not_run)
        if not due.is_spot:
            if len(due.blocks) == len(self._context.engine.model.blocks) and due.wiring:
                self._wholly_checked = due.at
            exceeded = {seen.where for seen in observations if detector.contract.exceeded_by(seen)}
            clean = set(due.blocks) - exceeded - not_run
            suspects = [block for block in suspects if block not in due.blocks]
            of_formats = [item for errors in world.gather(self._calls.format_errors) for item in errors.items()]
            if not detector.failed and (standing := self._monitor.settle(clean, observations, of_formats)):
                driver.enter(due.at, [seen for seen in standing if seen.rank == world.rank], is_spot=True)
        driver.follow_up(due, observations)
        self._schedule.call(suspects)
        self._judge_tiles()
        self._end_round()
        self.wants_stop = self._stops_on_failure() and driver.has_settled_on_failure

    def _stops_on_failure(self) -> bool:
        return self._context.config.shadow.on_fail == "stop" and self.detector.failed

    def _postpone(self, due: Round, loss: Tensor) -> None:
        """Moves a replay of a step that overflowed FP16 to the next, but judges an op with no cause to overflow."""
        self._driver.postpone(due)
        if due.at == self._context.config.last_step:
            self._schedule.call(due.blocks, due.wiring)
        self._calls.before_update(due, loss)
        if any(self._context.world.gather(bool(self._calls.needless_overflows))):
            self._driver.enter(due.at, self._calls.needless_overflows, is_spot=True)
            self.wants_stop = self._stops_on_failure()
        self._end_round()

    def _end_round(self) -> None:
        for check in self._checks:
            check.forget()
        self._round, self._observations, self._capsules = None, [], {}

    def _scaler_will_skip(self, loss: Tensor) -> bool:
        optimizer = self._context.engine.optimizer
        if optimizer.loss_scale <= 1 or not loss.isfinite():
            return False
        return any(self._context.world.gather(not optimizer.grad_norm().isfinite()))

    def _attachment(self, seen: Observation, finding: Finding) -> Attachment:
        if not (replayed := self._monitor.products.suspect(seen) or self._calls.suspect(seen)):
            return Attachment()
        key = (seen.where, seen.op, seen.call)
        if key not in self._capsules:
            config, backend = self._context.config, self._context.backend
            found = finding.step, finding.rank, finding.message
            origin = Origin(*found, backend.name, config.fault, provenance(backend), exact=config.exact)
            self._capsules[key] = free_capsule_path(self._directory.capsules, finding, self._context.world.size)
            save_capsule(self._capsules[key], Capsule(origin, replayed))
        capsule = self._capsules[key].relative_to(self._directory.path).as_posix()
        return Attachment(
            capsule, self._calls.rerun_failed.get(seen.where) if not seen.op else None, describe_call(replayed, seen)
        )

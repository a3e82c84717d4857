"""The trainer: takes one launch of a run from its first step to its summary, however it ends."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from vktrain.config.schema import Config
from vktrain.distributed.world import FirstFailureError, World
from vktrain.errors import SharedError, VktrainError, counted, describe, trace_if_asked
from vktrain.model.weights import weights_sha256
from vktrain.record.checkpoint import checkpoint_path, open_checkpoint
from vktrain.record.checksums import arrays_sha256
from vktrain.record.directory import RunDirectory
from vktrain.record.jsonl import METRICS
from vktrain.record.schema import Status, Summary
from vktrain.record.verdict import BROKE_OFF
from vktrain.report import write_run_report
from vktrain.train.branch import repeats
from vktrain.train.build import Components, build_components, build_observers
from vktrain.train.loop import train
from vktrain.train.memory_plan import describe_memory_plan
from vktrain.train.observers.metrics import DivergedError, MetricsReader, MetricsRow
from vktrain.train.observers.signals import SignalHandler
from vktrain.train.observers.watchdog import Watchdog
from vktrain.train.resume import OpenRun, open_run, plan_run, remember_stop, with_out
from vktrain.train.trackers import require_trackers, tracking

log = logging.getLogger(__name__)

_DRIFT = "the ranks ended with different weights"
_NO_UPDATE = (
    "the FP16 gradient has overflowed at every step, so no update was applied and the weights are the initial ones. "
    "Each overflow halves the loss scale: train more steps, or use bf16"
)


def train_run(config: Config, world: World, on_row: Callable[[MetricsRow], None] = lambda row: None) -> Summary:
    """Trains, or resumes if `config.out` holds a run. `on_row` sees each step's metrics.

    SIGTERM and Ctrl-C make it checkpoint and return early, with the signal's name in the summary on every rank.
    """
    with world.propagate_errors():
        plan = plan_run(with_out(config, world))
        if world.is_main_process:
            require_trackers(config.track)
    components = build_components(plan, world)
    _announce(components)
    with ExitStack() as held:
        # Until here there was nothing to save, and a signal simply ended the process.
        signals = SignalHandler(world)
        held.enter_context(signals.listening())
        run = open_run(config, components, held)
        if run.concluded:
            why = "the shadow has stopped this run" if run.concluded.status == "failed" else "no step is left to train"
            log.info(f"{why}, so this is the stored summary")
            if world.is_main_process and not run.directory.report.exists():
                _write_report(run.directory)
            return run.concluded
        sinks: list[Callable[[MetricsRow], None]] = []
        if world.is_main_process:
            trackers = held.enter_context(tracking(components.plan.config, run.directory, run.start))
            sinks = [lambda row: run.directory.append(METRICS, [row]), on_row, trackers]
        trainer = Trainer(components, run, signals, MetricsReader(plan.backend, components.clock, sinks))
        with trainer.watchdog.watching():
            return trainer.launch()


class Trainer:
    """Runs the loop and ends the launch. It knows checkpoints, evaluation and the shadow only as observers."""

    def __init__(self, components: Components, run: OpenRun, signals: SignalHandler, metrics: MetricsReader) -> None:
        self.components, self.run, self.signals, self.metrics = components, run, signals, metrics
        self.plan, self.world = components.plan, components.world
        self.watchdog = Watchdog(
            self.plan.config.timeout,
            self.world,
            self._record_hang,
            lambda: components.clock.activity in ("spot", "replay"),
        )
        self.observers = build_observers(
            components, run.checkpoints, run.start, run.record, metrics, self.watchdog, signals
        )

    def launch(self) -> Summary:
        try:
            self.run.restore(self.components, self.observers)
            try:
                self._train()
            except DivergedError as error:
                return self._end_in_divergence(error)
            return self._conclude()
        except KeyboardInterrupt:
            self._abort("interrupted", "interrupted.")
            raise
        except Exception as error:
            self._clean_up()
            when, is_shared = f"after step {self.metrics.step}: ", isinstance(error, SharedError)
            cause = when + describe(error) if is_shared else self.world.first_failure(error, when)
            summary = self._abort("failed", cause)
            # A finding outranks the crash that followed it, if there are no other ranks to leave waiting.
            if summary.shadow.verdict == "fail" and self.world.size == 1:
                trace_if_asked(error)
                return summary
            raise (SharedError if is_shared else FirstFailureError)(summary.error) from error

    def _train(self) -> None:
        components, start, last = self.components, self.run.start, self.plan.config.last_step
        if start < last and not self.signals.vote():
            with components.clock.pause_for("warm-up"):
                components.warm_up(start + 1)
            components.clock.reset("training")
            train(components.engine, components.loader.steps(start + 1, last), self.observers)
            self.metrics.flush()
        if self.metrics.skipped == self.plan.own_steps:
            raise DivergedError(self.metrics.step, _NO_UPDATE)
        for observer in self.observers:
            observer.on_end(self.metrics.step)

    def _end_in_divergence(self, error: DivergedError) -> Summary:
        self._clean_up()
        # The loop reads a loss one step late, so the step that gave the NaN may have gone unwatched.
        engine = self.components.engine
        if engine.optimizer.halted and (again := [o for o in self.observers if o.on_divergence(error.step)]):
            train(engine, [self.components.loader.step(error.step)], again)
        return self._abort("failed", str(error), diverged_at=error.step)

    def _conclude(self) -> Summary:
        """Writes the summary of a launch whose ranks are all in step. A collective."""
        world, directory = self.world, self.run.directory
        self.signals.vote()
        self.watchdog.expect(f"the summary of step {self.metrics.step}", slow=True)
        counters: Counter[str] = Counter()
        for of_rank in world.gather(self.plan.backend.counters()):
            counters.update(of_rank)
        hashes = world.gather(weights_sha256(self.components.engine.weights()))
        has_drifted = len(set(hashes)) > 1
        summary = self._summary("interrupted", None, [f"no sampled check failed, but {_DRIFT}"] if has_drifted else [])
        summary = replace(summary, weights_sha256=hashes[0], signal=self.signals.signal, counters=dict(counters))
        if has_drifted:
            summary = self._with_mixed_weights(summary)
        with world.propagate_errors():
            if world.is_main_process:
                directory.close(summary)
                _write_report(directory)
        if summary.status == "failed" and world.is_main_process:
            remember_stop(directory, world)
        return summary

    def _with_mixed_weights(self, summary: Summary) -> Summary:
        """The summary of ranks that differ. Each wrote a part of the checkpoint, and that mixture is the result."""
        notes = (*summary.shadow.notes, f"{_DRIFT.capitalize()}. The checkpoint is a mixture of them.")
        stored = summary.weights_sha256
        with self.world.propagate_errors():
            if self.world.is_main_process and summary.steps:
                checkpoint = open_checkpoint(checkpoint_path(self.run.directory.checkpoints, summary.steps))
                stored = arrays_sha256(checkpoint.tensors("model"))
        return replace(
            summary, shadow=replace(summary.shadow, notes=notes), weights_sha256=self.world.gather(stored)[0]
        )

    def _clean_up(self) -> None:
        for observer in self.observers:
            observer.on_error(self.metrics.step)

    def _record_hang(self, message: str) -> None:
        self._abort("failed", message, on_any_rank=True)

    def _abort(self, status: Status, error: str, diverged_at: int | None = None, on_any_rank: bool = False) -> Summary:
        """Writes the summary after an error. It needs no other rank and no device."""
        counters = self.plan.backend.counters() if self.world.size == 1 else {}
        summary = replace(self._summary(status, error, [BROKE_OFF]), diverged_at=diverged_at, counters=counters)
        directory = self.run.directory
        # A second error, on the same full disk, must not hide the first.
        with suppress(VktrainError, OSError):
            # What comes after the launch was concluded changes no result.
            if (on_any_rank or self.world.is_main_process) and not directory.is_closed():
                directory.close(summary)
                # A second Ctrl-C has no time for the page.
                if status == "failed":
                    _write_report(directory)
        return summary

    def _summary(self, status: Status, error: str | None, caveats: Sequence[str]) -> Summary:
        config = self.plan.config
        summary = Summary(
            status=status,
            steps=self.metrics.step,
            world_size=self.world.size,
            engine=config.engine.name,
            backend=config.backend,
            parameters=self.plan.parameters,
            out=str(self.run.directory.path),
            precision=config.precision,
            compiled=bool(config.compile),
            loss=self.metrics.loss,
            tokens_per_s=self.metrics.tokens_per_s,
            fault=config.fault,
            skipped_steps=self.metrics.skipped,
            error=error,
        )
        for observer in self.observers:
            summary = observer.summarize(summary, caveats)
        return summary


def _announce(components: Components) -> None:
    plan, config, ranks = components.plan, components.plan.config, counted(components.world.size, "rank")
    layers = f"eager, because {plan.eager_because}" if plan.eager_because else "compiled"
    log.info(f"{plan.parameters:,} parameters on {config.backend}, {ranks}, {config.precision}, {layers}")
    if config.recomputed_layers or config.engine.name == "fsdp":
        log.info(f"the memory plan {describe_memory_plan(config, components.world.size)}")
    if config.recipe:
        log.info(components.plan.describe_recipe())
    work = f"{counted(config.steps, 'step')} of {config.tokens_per_step:,} tokens"
    work += f", {plan.own_steps:,} of them this branch's own" * (plan.own_steps < config.steps)
    log.info(f"{work}: {components.corpus.epochs(plan.own_steps * config.tokens_per_step)}")
    if components.world.is_main_process:
        for sentence in repeats(plan.config, components.corpus, components.order, plan.origin):
            log.warning(sentence)
        for sentence in components.corpus.shortfalls(components.order, config.steps):
            log.warning(sentence)


def _write_report(directory: RunDirectory) -> None:
    """Writes report.html. It can be made again from the records, so a failure to write it fails no run."""
    try:
        write_run_report(directory.path)
    except Exception as error:
        log.warning("report.html was not written. %s", describe(error))

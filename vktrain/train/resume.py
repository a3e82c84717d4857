"""The rules of resuming: whether a launch starts a run, continues one, finds it concluded, or is refused."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from vktrain.backend import Backend
from vktrain.config.parse import parse_as
from vktrain.config.schema import Config
from vktrain.data.limits import with_token_limits
from vktrain.distributed.world import World
from vktrain.engine.observer import Observer
from vktrain.errors import SharedError, VktrainError, listing
from vktrain.io.snapshots import Pins
from vktrain.model.weights import weights_sha256
from vktrain.record.checkpoint import checkpoint_steps
from vktrain.record.directory import RunDirectory
from vktrain.record.files import json_sha256, plain
from vktrain.record.schema import Hashes, RunRecord, Start, Summary
from vktrain.train.branch import find_origin, require_branchable, require_same_parent
from vktrain.train.build import Components, Plan, make_plan
from vktrain.train.changes import INIT_SOURCE, changes, require_same_run
from vktrain.train.init_files import read_init_files, store_init_files, stored_init_files
from vktrain.train.observers.checkpoint import Checkpoints, find_damage
from vktrain.train.observers.records import HISTORY, edits_since_last_launch, with_edits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    """A run directory that this launch holds."""

    directory: RunDirectory
    checkpoints: Checkpoints
    #: The step after which training continues.
    start: int
    #: The stored summary, if no step is to be trained. It stands, since this launch's hardware has trained nothing.
    concluded: Summary | None
    record: RunRecord

    def restore(self, components: Components, observers: Sequence[Observer]) -> None:
        """Loads the checkpoint, if there is one, and starts the observers. A collective."""
        plan = components.plan
        with components.world.propagate_errors():
            if plan.origin:
                plan.origin.load(observers, plan.precision)
            elif self.start:
                self.checkpoints.load(observers)
            for observer in observers:
                observer.on_start()
        if self.start:
            components.engine.reload()
            log.info("%s after step %d", "branching" if plan.origin else "resuming", self.start)
        if plan.origin:
            # From here on the branch needs its parent no more.
            self.checkpoints.save(self.start, observers)


def plan_run(config: Config, backend: Backend | None = None) -> Plan:
    """The plan, with the run that it continues or branches from. Refuses one that it cannot."""
    directory = RunDirectory(Path(config.out).expanduser()) if config.out else None
    stored = directory.read_run() if directory and directory.has_run() else None
    newest = max(checkpoint_steps(directory.checkpoints), default=0) if directory and stored else 0
    if stored:
        # A branch that was killed before its first checkpoint needs its parent again.
        config = config if newest or config.branch_from else replace(config, branch_from=stored.config.branch_from)
        require_same_parent(config, stored)
    origin = (
        find_origin(config.branch_from, stored.parent if stored else None)
        if config.branch_from and not newest
        else None
    )
    parent = (origin.record.config, origin.checkpoint.step) if origin else (None, 0)
    config = with_token_limits(config, stored.config if stored else None, *parent)
    pins = Pins(stored.hub if stored else None, origin.record.hub if origin else ())
    with pins.applied():
        plan = make_plan(config, stored.config if stored else None, backend)
        if origin and not stored and plan.config.backend == origin.record.config.backend:
            # On the same hardware, `auto` keeps the parent's choices, and so its bits.
            plan = make_plan(config, origin.record.config, plan.backend)
        inherited = stored_init_files(origin.directory.path) if origin else None
        plan = replace(plan, init_files=inherited or read_init_files(plan.config.model, plan.tokenizer))
    if stored:
        require_same_run(plan.config, stored.config, range(stored.inherited_steps + 1, newest + 1))
    if origin:
        require_branchable(plan.config, origin, plan.tokenizer.sha256)
    return replace(plan, hub=pins, stored=stored, stored_step=newest, origin=origin)


def with_out(config: Config, world: World) -> Config:
    """The config with `out` set to the first attempt's folder, if it has none and torchrun has restarted it."""
    return config if config.out else replace(config, out=world.store_get(json_sha256(config)))


def remember_stop(directory: RunDirectory, world: World) -> None:
    """Keeps a stopped run stopped when torchrun restarts it. Training on would prune the last good checkpoint."""
    world.store_set(f"stopped/{directory.path}", "yes")


def open_run(asked: Config, components: Components, held: ExitStack) -> OpenRun:
    """Opens the directory, which rank 0 holds until `held` closes. A launch that is refused changes no record."""
    plan, world = components.plan, components.world
    config, stored, origin, path = plan.config, plan.stored, plan.origin, None
    if origin and (damage := find_damage(origin.checkpoint.path, world)):
        raise SharedError(f"branch_from={config.branch_from}: {damage}")
    initial_weights = _initial_weights_sha256(components)
    with world.propagate_errors():
        if world.is_main_process:
            directory = RunDirectory(Path(config.out).expanduser() if config.out else RunDirectory.new_path())
            path = str(directory.path)
            if not config.out:
                world.store_set(json_sha256(asked), path)
            directory.acquire()
            held.callback(directory.release)
            if (directory.read_run() if directory.has_run() else None) != stored:
                raise VktrainError(f"another run wrote to {path} while this one was starting. Try again.")
            hashes = _hashes(components, initial_weights, directory)
    path = world.gather(path)[0]
    if not world.is_main_process:
        directory = RunDirectory(Path(path))
    _require_shared(directory, world)
    checkpoints = Checkpoints(directory, config.checkpoint.keep, world, config.checkpoint.keep_every)
    damaged, concluded, record = checkpoints.find(), None, stored
    with world.propagate_errors():
        if world.is_main_process:
            summary, start = directory.read_summary(), checkpoints.committed
            _require_resumable(directory, checkpoints, damaged, summary)
            if bool(start) != bool(plan.stored_step):
                raise VktrainError(f"the checkpoints in {path} changed while this run was starting. Try again.")
            edited = edits_since_last_launch(directory, stored, checkpoints.open() if start else None) if stored else []
            is_trained = start >= config.last_step
            if is_trained and directory.is_closed() and summary and _is_conclusive(summary, start):
                _require_unedited(directory, stored, edited)
            checkpoints.tidy(damaged)
            is_stopped = config.shadow.on_fail == "stop" and world.store_get(f"stopped/{directory.path}")
            is_over = summary and (is_stopped or (is_trained and _is_conclusive(summary, start)))
            if summary and is_over and directory.is_closed() and not edited and not _hides_alarm(directory, summary):
                concluded = replace(summary, signal=None)
            else:
                if summary and summary.steps > start and not summary.error:
                    log.warning("the results of step %d will be replaced: no whole checkpoint has it.", summary.steps)
                for name in sorted(set(edited) - set(HISTORY)):
                    log.warning("%s was edited or damaged, and will be written anew.", name)
                record = with_edits(_record(components, path, hashes, start), edited)
                _begin(components, directory, record, edited)
    found, shared = world.gather(plain([concluded, record]) if world.is_main_process else None)[0]
    concluded = parse_as(Summary, found) if found else None
    start = origin.checkpoint.step if origin else checkpoints.committed
    return OpenRun(directory, checkpoints, start, concluded, parse_as(RunRecord, shared))


def _require_shared(directory: RunDirectory, world: World) -> None:
    """Refuses an `out` that the ranks do not share. Each leaves a mark, and rank 0 looks for all of them."""
    if world.size == 1:
        return
    with world.propagate_errors():
        directory.write_marker(f"{world.launch}-{world.rank}")
    with world.propagate_errors():
        marks = directory.collect_markers() if world.is_main_process else None
        if marks is not None and (apart := [r for r in range(world.size) if f"{world.launch}-{r}" not in marks]):
            raise VktrainError(
                f"out={directory.path} is not the same folder on rank {apart[0]} as on rank 0.\n"
                "Every rank writes its share of a checkpoint, so put out on a file system that all nodes share."
            )


def _require_resumable(
    directory: RunDirectory, checkpoints: Checkpoints, damaged: dict[int, str], summary: Summary | None
) -> None:
    """Refuses a folder that cannot be resumed, since starting over would replace its results."""
    advice = "Nothing was changed. To train again from step 1, name another out."
    # The shadow reads its alarms only once the logs are rewound, which is too late to refuse them.
    directory.has_alarms()
    if checkpoints.committed:
        if "optimizer" not in checkpoints.open().parts:
            raise VktrainError(f"{directory.path} is a bundle: it has weights, but cannot be resumed.\n{advice}")
    elif damaged:
        raise VktrainError(f"{' '.join(damaged.values())} There is no earlier checkpoint to resume from.\n{advice}")
    elif summary and (not directory.checkpoints.is_dir() or (summary.steps and not summary.error)):
        raise VktrainError(
            f"{directory.path} holds the results of {summary.steps:,} steps, but no checkpoint: "
            f"it is a bundle, or they were removed.\n{advice}"
        )


def _require_unedited(directory: RunDirectory, stored: RunRecord | None, edited: Sequence[str]) -> None:
    """Refuses a run with nothing left to do whose history has a new edit. A launch would only make that final."""
    if new := [name for name in edited if name in HISTORY and name not in (stored.edited if stored else ())]:
        raise VktrainError(
            f"{directory.path} has no step left to train, but its results cannot be trusted: "
            f"{listing(new)} was edited, damaged or removed.\nNothing was changed. Restore that, or name another out."
        )


def _hides_alarm(directory: RunDirectory, summary: Summary) -> bool:
    return directory.has_alarms() and summary.shadow.verdict != "fail"


def _is_conclusive(summary: Summary, step: int) -> bool:
    """Whether the summary is final. A launch that a signal ended has not evaluated yet."""
    return summary.steps == step and not summary.error and summary.eval_loss is not None


def _record(components: Components, out: str, hashes: Hashes, committed: int) -> RunRecord:
    """The content of run.json, with this launch."""
    plan, stored, origin = components.plan, components.plan.stored, components.plan.origin
    launch = _start(plan, origin.checkpoint.step if origin else committed, components.world)
    config = replace(plan.config, out=out)
    if stored:
        audit = stored.audit if stored.parent else components.corpus.audit
        config = replace(config, branch_from=config.branch_from or stored.config.branch_from)
        return replace(stored, config=config, starts=(*stored.starts, launch), audit=audit, hub=plan.hub.used)
    record = RunRecord(config, hashes, (launch,), components.corpus.audit, plan.hub.used, order=components.order)
    if not origin:
        return record
    parent = origin.parent()
    for doubt in (*(finding.message for finding in parent.findings[:1]), *parent.caveats):
        log.warning("this branch cannot pass, because of the steps that it takes over: %s", doubt)
    return replace(record, audit=origin.audit(components.corpus), parent=parent)


def _begin(components: Components, directory: RunDirectory, record: RunRecord, edited: Sequence[str]) -> None:
    """Writes the records that a launch starts with."""
    plan, start = components.plan, record.starts[-1].after_step
    inherited = plan.origin.directory.metrics_until(start) if plan.origin else b""
    directory.rewind(0 if plan.origin else start)
    directory.write_run(record)
    directory.checkpoints.mkdir(exist_ok=True)
    if plan.origin:
        directory.take_over_metrics(inherited)
        directory.rewind(start)
    plan.tokenizer.save(directory.path)
    store_init_files(directory.path, plan.init_files, edited)
    directory.write_eval_windows(components.corpus.eval_windows_NW)


def _start(plan: Plan, step: int, world: World) -> Start:
    changed, earlier = {}, plan.stored or (plan.origin.record if plan.origin else None)
    if earlier:
        branch_from = plan.config.branch_from or earlier.config.branch_from
        changed = changes(replace(plan.config, out=earlier.config.out, branch_from=branch_from), earlier.config)
        if earlier.starts and earlier.starts[-1].world_size != world.size:
            changed["world_size"] = world.size
    if changed:
        since = "since the last launch" if plan.stored else "from the parent"
        log.info("changed %s: %s", since, ", ".join(f"{key}={now}" for key, now in changed.items()))
    return Start(step, world.size, changed, plan.provenance(), plan.config.engine.name)


def _initial_weights_sha256(components: Components) -> str:
    """The hash of the weights that step 1 starts from, on rank 0. A checkpoint spares making them. A collective."""
    plan, world = components.plan, components.world
    if plan.is_fresh:
        weights = components.engine.weights()
        if world.is_main_process:
            return weights_sha256(weights)
        for name in sorted(weights):
            weights[name]
        return ""
    earlier = plan.stored or (plan.origin.record if plan.origin else None)
    assert earlier
    sha256 = earlier.hashes.initial_weights
    with world.propagate_errors(), plan.hub.applied():
        if world.is_main_process and plan.stored and changes(plan.config, earlier.config).keys() & set(INIT_SOURCE):
            sha256 = weights_sha256(plan.initial_weights)
    return sha256


def _hashes(components: Components, initial_weights: str, directory: RunDirectory) -> Hashes:
    plan, corpus = components.plan, components.corpus
    hashes = Hashes(initial_weights, corpus.train_sha256, corpus.eval_sha256, plan.tokenizer.sha256)
    for name, now in vars(hashes).items():
        if plan.stored and getattr(plan.stored.hashes, name) != now:
            raise VktrainError(
                f"{directory.path} holds a run with other {name.replace('_', ' ')}.\n"
                "Resume with the same data.train, data.eval and data.eval_windows, or name another out."
            )
    return hashes

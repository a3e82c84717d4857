"""Copies a run's metrics to W&B and TensorBoard. The run directory stays the record, and a tracker is only a view.

Neither library is imported unless its key is set.
"""

import logging
import math
import os
import queue
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import util
from pathlib import Path
from typing import Any, Protocol

from vktrain.config.schema import Config, TrackConfig, flatten
from vktrain.errors import VktrainError, describe
from vktrain.io.credentials import without_credentials
from vktrain.record.directory import RunDirectory
from vktrain.record.files import plain, write_atomically
from vktrain.record.jsonl import SHADOW, Measurement, flat_row, tail_shadow_log
from vktrain.record.schema import Summary

log = logging.getLogger(__name__)

#: How long a launch that has ended waits for a tracker.
CLOSE_TIMEOUT_SECONDS = 120.0
_MAX_QUEUED = 100_000
_FLUSH_SECONDS = 10


def require_trackers(track: TrackConfig) -> None:
    """Raises unless each enabled tracker is installed. Once training has begun, its trouble is only a warning."""
    for name in _enabled(track):
        found = util.find_spec(name)
        # A folder of that name in the working directory, as both libraries leave, is found without an origin.
        if not found or not found.origin:
            raise VktrainError(
                f"track.{name} needs {name}, which is not installed.\n"
                f"Run pip install 'vktrain[{name}]', or leave track.{name} out."
            )


@contextmanager
def tracking(config: Config, directory: RunDirectory, start: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a sink for the metrics of the steps after `start`. Enter it once the directory has been rewound."""
    loggers = []
    for name in _enabled(config.track):
        try:
            loggers.append(
                BackgroundLogger(name, _TRACKERS[name](config, directory, start), ScalarCollector(directory))
            )
        except Exception as error:
            log.warning("%s did not start, and training goes on without it. %s", name, describe(error))

    def sink(row: dict[str, Any]) -> None:
        for logger in loggers:
            logger.send(row)

    try:
        yield sink
    finally:
        for logger in loggers:
            logger.close()


def _enabled(track: TrackConfig) -> list[str]:
    return [name for name in _TRACKERS if getattr(track, name)]


class Tracker(Protocol):
    def write(self, step: int, scalars: dict[str, float]) -> None: ...

    def close(self, summary: Summary | None) -> None: ...


class ScalarCollector:
    """Joins each step's metrics with the shadow's measurements, as those appear in shadow.jsonl."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._log = directory, directory.path / SHADOW
        self._offset = self._size()
        # Metrics arrive a step late, so the shadow may be ahead of them.
        self._pending: dict[int, list[Measurement]] = defaultdict(list)

    def of_step(self, row: dict[str, Any]) -> dict[str, float]:
        if row["step"] >= max(self._pending, default=0):
            self._follow(row["step"])
        scalars = {name: float(value) for name, value in flat_row(row).items() if isinstance(value, int | float)}
        if "twin_loss" in scalars:
            scalars["twin_gap"] = scalars["loss"] - scalars["twin_loss"]
        del scalars["step"]
        return scalars | _shadow_scalars(self._pending.pop(row["step"], []))

    def at_end(self) -> tuple[Summary | None, dict[int, dict[str, float]]]:
        """The summary, and by step the scalars that no metrics row brought: the evaluation, and a NaN step's checks."""
        self._follow(math.inf)
        rest = {step: _shadow_scalars(seen) for step, seen in sorted(self._pending.items())}
        summary = self._directory.read_summary()
        if summary and summary.eval_loss is not None:
            rest.setdefault(summary.steps, {})["eval_loss"] = summary.eval_loss
        return summary, rest

    def _follow(self, step: float) -> None:
        """Reads new rows, up to the first that is beyond `step`."""
        if self._size() <= self._offset:
            return
        for end, row in tail_shadow_log(self._directory.path, self._offset):
            self._offset = end
            self._pending[row.step] += row.measurements
            if row.step > step:
                return

    def _size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0


def _shadow_scalars(seen: list[Measurement]) -> dict[str, float]:
    """The scalars of the highest-scoring measurement of each check, op and direction, over all ranks and layers."""
    judged = sorted((each for each in seen if each.score is not None), key=lambda each: each.severity)
    scalars: dict[str, float] = {}
    for each in judged:
        kind = ".".join(filter(None, (each.check, each.op, each.direction)))
        score = each.severity[0]
        # A broken result has no size, and zero would look healthy.
        error, slope = (each.error, each.slope) if math.isfinite(score) else (math.nan, math.nan)
        scalars |= {f"shadow_score/{kind}": score, f"shadow_error/{kind}": error, f"shadow_slope/{kind}": slope}
    # The evaluation may come after its step's totals have gone out, and must not replace them.
    if scores := [each.severity[0] for each in judged if each.check != "evaluation"]:
        scalars |= {"shadow/highest_score": scores[-1], "shadow/over_limit": sum(score > 1 for score in scores)}
    return scalars


class BackgroundLogger:
    """Feeds one tracker from a thread of its own, so that training outlives a tracker that fails or hangs."""

    def __init__(self, name: str, tracker: Tracker, scalars: ScalarCollector) -> None:
        self._name, self._tracker, self._scalars = name, tracker, scalars
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._disabled = False
        self._thread = threading.Thread(target=self._work, name=f"vktrain-{name}", daemon=True)
        self._thread.start()

    def send(self, row: dict[str, Any]) -> None:
        if self._rows.qsize() >= _MAX_QUEUED:
            self._disable(f"It is {_MAX_QUEUED:,} steps behind.")
        if not self._disabled:
            self._rows.put(dict(row))

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._disable(f"It did not finish within {CLOSE_TIMEOUT_SECONDS:g} seconds.")

    def _work(self) -> None:
        try:
            for row in iter(self._rows.get, None):
                self._tracker.write(row["step"], self._scalars.of_step(row))
            summary, rest = self._scalars.at_end()
            for step, scalars in rest.items():
                self._tracker.write(step, scalars)
            self._tracker.close(summary)
        except Exception as error:
            self._disable(describe(error))
            with suppress(Exception):
                self._tracker.close(None)

    def _disable(self, cause: str) -> None:
        if not self._disabled:
            self._disabled = True
            log.warning("%s gets no more figures. The run directory has them all. %s", self._name, cause)


class TensorBoardTracker:
    def __init__(self, config: Config, directory: RunDirectory, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier launches wrote from purge_step on, as a resume rewinds the logs.
        self._writer = SummaryWriter(
            str(directory.path / "tensorboard"), purge_step=start + 1, flush_secs=_FLUSH_SECONDS
        )

    def write(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self, summary: Summary | None) -> None:
        if summary:
            self._writer.add_text("shadow/verdict", summary.shadow.verdict, summary.steps)
        self._writer.close()


class WandbTracker:
    """One Weights & Biases run for one run directory, however often that is resumed."""

    def __init__(self, config: Config, directory: RunDirectory, start: int) -> None:
        # The user turned on their project, not W&B's own crash reports.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # W&B stores the command line.
        sys.argv[:] = map(without_credentials, sys.argv)
        # Capturing the console would take the terminal from the progress line.
        settings = wandb.Settings(console="off", quiet=True)
        if hasattr(settings, "finish_timeout"):
            settings.finish_timeout = CLOSE_TIMEOUT_SECONDS
        self._run = wandb.init(
            project=config.track.wandb,
            name=os.environ.get("WANDB_NAME") or directory.path.resolve().name,
            id=_run_id(directory.path / "wandb" / "run-id"),
            resume="allow",
            dir=directory.path,
            settings=settings,
        )
        self._run.config.update(plain(flatten(config)), allow_val_change=True)
        # W&B drops rows whose own step is not new, as after a resume from an earlier checkpoint. Ours is a column.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        # Until this launch gives its own, the verdict of the last one would stand for steps that it never saw.
        self._run.summary.update({"status": "running", "verdict": "pending", "reason": ""})

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step} | scalars)

    def close(self, summary: Summary | None) -> None:
        if summary:
            shadow = summary.shadow
            self._run.summary.update({"status": summary.status, "verdict": shadow.verdict, "reason": shadow.reason})
        self._run.finish(exit_code=int(not summary or summary.status == "failed" or summary.shadow.verdict == "fail"))


def _run_id(path: Path) -> str:
    """The run's stored id. `WANDB_RUN_ID` can name only one run, so the first in this process uses it up."""
    given = os.environ.pop("WANDB_RUN_ID", None)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, (given or uuid.uuid4().hex[:16]).encode())
    return path.read_text(encoding="utf-8").strip()


# By the name that the key, the library and the extra share.
_TRACKERS: dict[str, Callable[[Config, RunDirectory, int], Tracker]] = {
    "wandb": WandbTracker,
    "tensorboard": TensorBoardTracker,
}

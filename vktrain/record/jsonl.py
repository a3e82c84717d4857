"""The readers of a run's two logs, metrics.jsonl and shadow.jsonl. Both may end in a line that a kill cut off."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vktrain.errors import VktrainError
from vktrain.io.nesting import parse_json
from vktrain.io.text import read_lines
from vktrain.record.files import collect_errors

T = TypeVar("T")

METRICS = "metrics.jsonl"
SHADOW = "shadow.jsonl"
_STEP = re.compile(rb'"step": ?(\d{1,18})')
_COMPARED = ("loss", "grad_norm", "lr", "tokens_per_s")
#: Ends the name of a column that holds a value for each source of the data.
BY_SOURCE = "_by_source"
_PLOTTED = ("expert_load_max", "loss", "twin_loss", "eval_loss", "twin_eval_loss", "grad_norm", "tokens_per_s")


class _DamagedLineError(VktrainError):
    """A complete line of a log is not a valid row."""


@dataclass(frozen=True)
class Series:
    """Values by step. `steps` rise, and a recorded value that is not finite is NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __sub__(self, other: "Series") -> "Series":
        """The difference at the steps that both have."""
        steps, mine, theirs = np.intersect1d(self.steps, other.steps, return_indices=True)
        with np.errstate(invalid="ignore", over="ignore"):
            return Series(steps, self.values[mine] - other.values[theirs])


@dataclass(frozen=True)
class StepMetrics:
    """The columns of metrics.jsonl that `compare` needs. Index 0 is step 1, and null is NaN."""

    loss: np.ndarray
    grad_norm: np.ndarray
    lr: np.ndarray
    tokens_per_s: np.ndarray
    batch_hash: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.batch_hash)


@dataclass(frozen=True)
class Curves:
    """The columns of metrics.jsonl that hold a value, for plotting."""

    last_step: int
    columns: dict[str, Series]


@dataclass(frozen=True)
class Measurement:
    """One tensor of one line of shadow.jsonl."""

    step: int
    rank: int
    check: str
    op: str
    direction: str
    where: str
    tensor: str
    #: A multiple of the limit: infinite for a broken result, and None if nothing could be judged.
    score: float | None
    error: float
    control_error: float
    slope: float

    @property
    def severity(self) -> tuple[float, float]:
        return (-1.0 if self.score is None else self.score, self.error)

    @property
    def layer(self) -> str:
        """The layer that `where` is in: `model.layers.3` for an external model's `model.layers.3.mlp.up_proj`."""
        found = re.match(r"(.+?\.\d+)\.", self.where)
        return found[1] if found else self.where


@dataclass(frozen=True)
class ShadowRow:
    """One line of shadow.jsonl."""

    step: int
    #: Whether the step overflowed FP16, and so could not be checked.
    skipped: bool
    measurements: list[Measurement]


def read_step_metrics(folder: Path, errors: list[str]) -> StepMetrics:
    """Reads metrics.jsonl strictly: up to the first line that is not the next step's, which goes into `errors`."""
    path = folder / METRICS
    numbers: list[list[float]] = []
    hashes: list[str] = []

    def parse(row: dict[str, Any]) -> tuple[list[float], str]:
        values = [math.nan if row[key] is None else float(row[key]) for key in _COMPARED]
        if row["step"] != len(hashes) + 1:
            raise VktrainError(f"{METRICS} has step {row['step']} where step {len(hashes) + 1} belongs")
        return values, str(row["batch_hash"])

    with collect_errors(errors):
        try:
            for values, batch_hash in _rows(path, parse, read_lines):
                numbers.append(values)
                hashes.append(batch_hash)
        except _DamagedLineError:
            errors.append(f"{METRICS} is damaged after step {len(hashes)}")
    loss, grad_norm, lr, tokens_per_s = np.array(numbers).reshape(-1, len(_COMPARED)).T
    return StepMetrics(loss, grad_norm, lr, tokens_per_s, tuple(hashes))


def read_curves(folder: Path, null_is_missing: bool = False) -> Curves:
    """Reads metrics.jsonl with any steps and columns.

    JSON stores NaN as null. An external loop also stores null for a loss that the shadow never saw.
    """
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(row: dict[str, Any]) -> int:
        for name, value in flat_row(row).items():
            if name.partition("/")[0] in _PLOTTED and not (value is None and null_is_missing):
                steps[name].append(row["step"])
                values[name].append(math.nan if value is None else value)
        return int(row["step"])

    last = max(_rows(folder / METRICS, add, _raw_lines), default=0)
    return Curves(last, {name: Series(np.asarray(steps[name]), np.asarray(values[name])) for name in steps})


def flat_row(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics with a column for each source, such as `eval_loss/books.txt`."""
    flat = {name: value for name, value in row.items() if not name.endswith(BY_SOURCE)}
    for name in (name for name in row if name.endswith(BY_SOURCE)):
        flat |= {f"{name.removesuffix(BY_SOURCE)}/{source}": value for source, value in row[name].items()}
    return flat


def read_shadow_log(folder: Path) -> Iterator[ShadowRow]:
    return _rows(folder / SHADOW, _shadow_row, _raw_lines)


def tail_shadow_log(folder: Path, offset: int) -> Iterator[tuple[int, ShadowRow]]:
    """Yields each complete row after byte `offset` of a log that is still growing, with the offset of its end."""
    for line in _raw_lines(folder / SHADOW, offset):
        if not line.endswith(b"\n"):
            return
        offset += len(line)
        yield offset, _shadow_row(parse_json(line))


def bytes_until(path: Path, step: int) -> int:
    """The length of the part of a log that holds the rows up to `step`. Damage among those rows is an error."""
    length = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.strip() or parse_json(line)["step"] <= step:
                    length += len(line)
                    continue
                # The shadow may check a step again after the next has begun.
                is_end = path.name == SHADOW or not _holds_step_up_to(file, step)
            except (ValueError, KeyError, TypeError):
                # A kill can leave the last row unfinished, and a power cut can leave zeros where rows were to be.
                is_torn = not line.endswith(b"\n") and len(_STEP.findall(line)) < 2
                is_end = is_torn or (b"\0" in line and not _holds_step_up_to(chain([line], file), step))
            if not is_end:
                raise _damaged(path, number)
            break
    return length


def _holds_step_up_to(lines: Iterable[bytes], step: int) -> bool:
    return any(int(found) <= step for line in lines for found in _STEP.findall(line))


def _rows(
    path: Path, parse: Callable[[dict[str, Any]], T], lines: Callable[[Path], Iterator[str | bytes]]
) -> Iterator[T]:
    """Yields `parse` of each row of a log, if it exists."""
    for number, line in enumerate(lines(path) if path.exists() else (), 1):
        try:
            if line.strip():
                yield parse(parse_json(line))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            # A kill can leave the last line unfinished.
            if line[-1:] in ("\n", b"\n"):
                raise _damaged(path, number) from None


def _raw_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        yield from file


def _damaged(path: Path, number: int) -> VktrainError:
    return _DamagedLineError(f"{path}, line {number} is damaged. Mend or delete that line.")


def _shadow_row(row: dict[str, Any]) -> ShadowRow:
    measurements = [
        Measurement(
            step=int(row["step"]),
            rank=int(row["rank"]),
            check=str(row["check"]),
            op=str(row["op"] or ""),
            direction=str(metrics["direction"] or ""),
            where=str(row["where"]),
            tensor=tensor,
            score=None if metrics["standing"] == "unjudged" else _number(metrics["score"]),
            error=_number(metrics["error"]),
            control_error=_number(metrics["control_error"]),
            slope=_number(metrics["slope"]),
        )
        for tensor, metrics in row.get("tensors", {}).items()
    ]
    return ShadowRow(int(row.get("step", 0)), "skipped" in row, measurements)


def _number(value: float | None) -> float:
    return math.inf if value is None or math.isnan(value) else float(value)

"""What `compare` finds, in one shape for every kind of input. This is its `--json`."""

from dataclasses import dataclass
from typing import Literal

from vktrain.evidence.statistics import Paired, Trajectory

#: In order of precedence: the first that applies is the verdict.
Verdict = Literal["not-twins", "different", "inconclusive", "consistent", "equivalent"]


@dataclass(frozen=True)
class Check:
    status: Literal["pass", "fail", "unknown"]
    reason: str


@dataclass(frozen=True)
class Checks:
    """What it takes to call two sides equivalent."""

    twin: Check
    unseen: Check
    paired: Check
    rerunnable: Check
    seeds: Check


@dataclass(frozen=True)
class Source:
    """Where one side's curves were read."""

    path: str
    format: str
    column: str
    step_column: str | None
    grad_norm_column: str | None
    points: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Course(Trajectory):
    """A trajectory, with the steps where things happen."""

    first_step: int | None = None
    last_step: int | None = None
    max_gap_step: int | None = None
    parts_at: int | None = None
    #: None if the curves never part, or end apart.
    rejoins_at: int | None = None


@dataclass(frozen=True)
class Limit:
    """One gap against what is allowed. Meeting either the absolute or the relative limit is enough."""

    name: str
    gap: float
    relative_gap: float
    absolute_limit: float | None
    relative_limit: float
    met: bool


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    reason: str
    #: What would settle an inconclusive verdict.
    remedies: tuple[str, ...]
    candidate: Source
    reference: Source
    trajectory: Course
    grad_norm: Course | None
    limits: tuple[Limit, ...]
    paired: Paired
    checks: Checks
    notes: tuple[str, ...]

"""The detector for the user's model, whose modules nest and cannot all be checked."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vktrain.distributed.world import World
from vktrain.errors import listing
from vktrain.model.spec import split_parameter_name
from vktrain.numerics import messages
from vktrain.numerics.contract import Contract
from vktrain.numerics.detector import CALL_CHECKS, Detector, coverage_key
from vktrain.numerics.ops import QUANTIZED_OPS
from vktrain.record.schema import Alarm, Observation, ShadowSummary
from vktrain.shadow.driver import Driver
from vktrain.shadow.external.coverage import ALLOWED, OPEN, CoverageTracker, Unchecked
from vktrain.shadow.external.loop import Loop
from vktrain.shadow.external.zero import is_partitioned

log = logging.getLogger(__name__)

_REASONS_SHOWN = 3
# Trackers cannot plot infinity.
_HIGHEST_SCORE = 1e9
OWN_CODE = (
    "The reference was the model's own code, so this finds faults of the device and its libraries, "
    "but not those of a kernel written in the model: give reference= for these"
)


class ModuleDetector(Detector):
    def __init__(self, contract: Contract, world: World, has_reference: bool) -> None:
        super().__init__(contract)
        self._world, self._has_reference = world, has_reference
        self._unchecked: dict[str, Unchecked] = {}
        self._remarks: list[str] = []
        self._not_finite: str | None = None
        #: The highest score of the last round.
        self.latest_score = 0.0
        if not has_reference:
            self.note("reference", f"{OWN_CODE}.")

    def qualify(self, text: str) -> None:
        """Adds a sentence to the reason for a `pass`."""
        self._remarks.append(text)

    def remark(self, topic: str, text: str) -> None:
        """Adds a note that the reason for a `pass` repeats."""
        if topic not in self.history.notes:
            self._remarks.append(text.removesuffix("."))
            if self._world.is_main_process:
                log.warning("%s", text)
        self.note(topic, text)

    def enter(self, step: int, observations: Sequence[Observation], is_spot: bool = False) -> list[str]:
        if lost := next((seen for seen in observations if seen.figures.standing == "unjudged"), None):
            self._not_finite = self._not_finite or f"at step {step}, {messages.series(lost)} is NaN or infinite"
        self.latest_score = min(max(map(self.contract.score, observations), default=0.0), _HIGHEST_SCORE)
        # Modules of one class make one finding, which must not be placed on a parent for its child's fault.
        beyond = {(seen.op, seen.rank, seen.where) for seen in observations if self.contract.exceeded_by(seen)}

        def is_inherited(seen: Observation) -> bool:
            inner = (where for op, rank, where in beyond if (op, rank) == (seen.op, seen.rank))
            return seen.check == "block" and any(where.startswith(f"{seen.where}.") for where in inner)

        return super().enter(step, [seen for seen in observations if not is_inherited(seen)], is_spot)

    def share(self, coverage: CoverageTracker) -> None:
        """Collects every rank's coverage gaps. A collective."""
        self._unchecked = _by_importance(
            Unchecked(*gap) for rank in self._world.gather(coverage.unchecked()) for gap in rank
        )

    def unchecked(self, coverage: CoverageTracker) -> dict[str, Unchecked]:
        """What was not checked on any rank, the most important first."""
        return self._unchecked if self.history.rounds else _by_importance(coverage.unchecked())

    def conclude(self, driver: Driver, loop: Loop, unfinished: bool) -> ShadowSummary:
        """The summary so far. `unfinished`: some blocks have not yet had a turn."""
        checks = ["update", *(["reduce", "replicas"] if self._world.size > 1 else [])]
        owners = dict.fromkeys(split_parameter_name(name)[0] for name, w in loop.weights.items() if w.requires_grad)
        could: dict[str, list[str]] = defaultdict(list, {check: list(owners) for check in checks})
        if any(map(is_partitioned, loop.weights.values())):
            # ZeRO's optimizer updates flat partitions, which belong to no module.
            could["update"] = []
        for info in loop.modules:
            if not info.is_container:
                could[info.check].append("model" if info.check == "step" else info.name)
        required = [coverage_key(check, rank=rank) for check in checks for rank in range(self._world.size)]
        unchecked = list(self.unchecked(loop.coverage).values())
        blocking, allowed = (_by_reason(gap for gap in unchecked if gap.standing == at) for at in (OPEN, ALLOWED))
        gap = self._gap(blocking, unfinished) if self.history.rounds or blocking else None
        remarks = [
            *[f"But {_first_few(allowed)}"] * bool(allowed),
            *self._remarks,
            *[OWN_CODE] * (not self._has_reference),
        ]
        summary = driver.summary(could, required, [f"no fault was found, but {gap}"] if gap else [], (), remarks)
        notes = [f"Not checked: {listing(parts)}: {why}." for why, parts in _by_reason(unchecked).items()]
        return replace(summary, notes=(*summary.notes, *notes))

    def _gap(self, blocking: dict[str, list[str]], unfinished: bool) -> str | None:
        if self._not_finite:
            return f"{self._not_finite} on the host too, so it could not be judged"
        if blocking:
            return _first_few(blocking)
        ranks = {rank for check, seen in self.history.seen.items() if check in CALL_CHECKS for rank in seen.ranks}
        if missing := sorted(set(range(self._world.size)) - ranks):
            return f"no module was checked on {messages.ranks(missing)}"
        return "not every part has had its turn for the host's memory yet" if unfinished else None

    def _cause_first(self, alarm: Alarm) -> tuple[float, ...]:
        """The innermost part comes first, since a faulty one fails those around it too."""
        seen, (check, *rest) = alarm.observation, super()._cause_first(alarm)
        depth = seen.where.count(".") if seen.check == "block" else int(seen.op in QUANTIZED_OPS)
        return check, -depth, *rest


def _by_importance(gaps: Iterable[Unchecked]) -> dict[str, Unchecked]:
    found: dict[str, Unchecked] = {}
    for gap in sorted(gaps, key=lambda gap: gap[:3]):
        found.setdefault(gap.part, gap)
    return found


def _by_reason(gaps: Iterable[Unchecked]) -> dict[str, list[str]]:
    parts = defaultdict(list)
    for gap in gaps:
        parts[gap.why].append(gap.part)
    return parts


def _first_few(by_reason: dict[str, list[str]]) -> str:
    clauses = [
        f"{listing(parts, 2)} {'were' if parts[1:] else 'was'} not checked: {why}" for why, parts in by_reason.items()
    ]
    more = sum(map(len, list(by_reason.values())[_REASONS_SHOWN:]))
    return "; ".join(clauses[:_REASONS_SHOWN]) + (f" (and {more} more)" if more else "")

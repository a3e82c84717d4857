"""Gathers evidence into rows, and saves the call behind a failing one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from vktrain.backend.ops import OP_NAMES
from vktrain.numerics.call import HOST
from vktrain.numerics.call_site import ReplayResult
from vktrain.numerics.capsule import Capsule, Origin, save_capsule
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judgment as CallJudgment
from vktrain.numerics.metrics import aligned
from vktrain.record.conformance import JUDGMENTS, Accuracy, Judgment, Row
from vktrain.record.schema import Direction, Observation
from vktrain.record.verdict import decide
from vktrain.verify.accuracy import AccuracyRow, row_status, score_observation

MODEL, TRAINING, REAL_SIZE = "model", "training", "real_size"
#: The cell of the ops that have no sample in the layouts of sequences.
EDGE_CASES = "edge_cases"
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")

# Past this, a row points to the first capsule of its op. One of a large model's calls can take gigabytes.
_CAPSULE_BYTES = 1 << 30


@dataclass(frozen=True)
class RowKey:
    """The op and cell of a row. It has one row for each judgment."""

    op: str
    cell: str
    displaced: bool = False


class Matrix:
    """The conformance matrix while it is being filled."""

    def __init__(self, out: Path, origin: Origin, invariance_required: bool, ranks: int) -> None:
        self.invariance_required = invariance_required
        self._out, self._origin, self._ranks = out, origin, ranks
        self._accuracy_rows: dict[tuple[RowKey, Direction], AccuracyRow] = {}
        self._implementations: dict[RowKey, dict[str, None]] = {}
        self._settled: list[Row] = []
        self._capsules: dict[tuple[RowKey, Judgment], str] = {}
        self._capsule_bytes = 0

    def accuracy_row(self, place: RowKey, direction: Direction, implementation: str) -> AccuracyRow:
        self._implementations.setdefault(place, {})[implementation] = None
        return self._accuracy_rows.setdefault((place, direction), AccuracyRow())

    def enter(self, place: RowKey, implementation: str, seen: Observation, accuracy: Accuracy) -> None:
        self.accuracy_row(place, seen.direction or "forward", implementation).enter(seen, accuracy)

    def enter_call(self, place: RowKey, implementation: str, replayed: ReplayResult) -> None:
        triples = aligned(replayed.call.results(), replayed.reference, replayed.control)
        for seen, (_, _, tensors) in zip(replayed.observations(), triples, strict=True):
            self.enter(place, implementation, *score_observation(seen, *tensors))
        self._keep_failed(place, replayed)

    def enter_judgment(self, place: RowKey, implementation: str, judgment: CallJudgment) -> None:
        """Enters a call that the shadow's judge has replayed."""
        for seen in judgment.observations:
            row = self.accuracy_row(place, seen.direction or "forward", implementation)
            row.enter(*score_observation(seen), judgment.suspect)
        if judgment.suspect:
            self._keep_failed(place, judgment.suspect)

    def enter_gap(self, place: RowKey, implementation: str, why: str) -> None:
        """Keeps the accuracy rows from passing, since something that they stand for was not judged."""
        for direction in DIRECTIONS:
            self.accuracy_row(place, direction, implementation).gaps.append(why)

    def enter_invariance_gap(self, place: RowKey, implementation: str, why: str) -> None:
        gates = self.invariance_required
        self._settled += [Row(place.op, j, place.cell, "n/a", implementation, why, gates) for j in JUDGMENTS[2:]]

    def enter_error(
        self, place: RowKey, implementation: str, error: Exception, replayed: ReplayResult | None = None
    ) -> None:
        for direction in DIRECTIONS:
            self.accuracy_row(place, direction, implementation).error = f"{place.op} raised in {place.cell}: {error}"
        if replayed:
            self._keep_failed(place, replayed)

    def enter_invariance(
        self,
        place: RowKey,
        direction: Direction,
        implementation: str,
        difference: float,
        detail: str,
        attachment: Callable[[], ReplayResult] | None = None,
    ) -> None:
        """Adds an invariance row. `detail` is empty if every bit agreed."""
        judgment: Judgment = "forward_invariance" if direction == "forward" else "gradient_invariance"
        gates = self.invariance_required
        if detail and gates and attachment:
            self._keep(place, [judgment], attachment, replace(self._origin, message=detail, cell=place.cell))
        status = row_status(decide(failures=[detail] if detail else [], checked={place.cell: True}))
        row = Row(place.op, judgment, place.cell, status, implementation, detail, gates, difference=difference)
        self._settled.append(replace(row, capsule=self._capsules.get((place, judgment))))

    def skip(self, place: RowKey, implementation: str, why: str) -> None:
        """Says why the accuracy rows do not apply, unless they were judged."""
        if place not in self._implementations:
            self._settled += [
                Row(place.op, _accuracy(d), place.cell, "n/a", implementation, why, False, place.displaced)
                for d in DIRECTIONS
            ]

    def draw_until_settled(self, draw: Callable[[int], None]) -> None:
        """Draws again while one of its rows is beyond a limit but short of the alarm."""
        earlier = {key for key, evidence in self._accuracy_rows.items() if evidence.is_borderline}
        for number in range(load_contract().sampling.verify_draws):
            draw(number)
            if not any(evidence.is_borderline for key, evidence in self._accuracy_rows.items() if key not in earlier):
                return

    def rows(self) -> tuple[Row, ...]:
        rows = list(self._settled)
        for (place, direction), evidence in self._accuracy_rows.items():
            (status, detail), judgment = evidence.outcome(), _accuracy(direction)
            row = Row(place.op, judgment, place.cell, status, ", ".join(self._implementations[place]), detail)
            capsule = self._capsules.get((place, judgment))
            rows.append(replace(row, displaced=place.displaced, accuracy=evidence.accuracy, capsule=capsule))
        ops = (*OP_NAMES, MODEL)
        return tuple(sorted(rows, key=lambda row: (row.displaced, ops.index(row.op), JUDGMENTS.index(row.judgment))))

    def _keep_failed(self, place: RowKey, replayed: ReplayResult) -> None:
        """Keeps the call for each row that it has just failed."""
        own = {_accuracy(d): evidence for d in DIRECTIONS if (evidence := self._accuracy_rows.get((place, d)))}
        failed = {j: evidence for j, evidence in own.items() if evidence.failed and (place, j) not in self._capsules}
        if failed:
            message = " ".join(dict.fromkeys(evidence.outcome()[1] for evidence in failed.values()))
            origin = replace(self._origin, message=message, exact=self._origin.exact and not place.displaced)
            self._keep(place, failed, lambda: replayed.to(HOST), origin)

    def _keep(
        self, place: RowKey, judgments: Iterable[Judgment], attachment: Callable[[], ReplayResult], origin: Origin
    ) -> None:
        judgments = list(judgments)
        alike = (place.op, place.displaced, judgments[0])
        name = next((n for (p, j), n in self._capsules.items() if (p.op, p.displaced, j) == alike), None)
        if name is None or self._capsule_bytes < _CAPSULE_BYTES:
            name = f"capsules/{place.op}.{judgments[0]}.{place.cell}{'.own' * place.displaced}"
            name += f"-rank{origin.rank}" if self._ranks > 1 else ""
            made_up = place.cell == REAL_SIZE or (place.op != MODEL and place.cell != TRAINING)
            save_capsule(self._out / name, Capsule(replace(origin, synthetic=made_up), attachment()))
            self._capsule_bytes += sum(path.stat().st_size for path in (self._out / name).iterdir())
        self._capsules |= {(place, judgment): name for judgment in judgments}


def _accuracy(direction: Direction) -> Judgment:
    return "forward_accuracy" if direction == "forward" else "gradient_accuracy"

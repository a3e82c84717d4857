"""Closes a round of checks: shares each rank's observations, enters them, writes them down and speaks up."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vktrain.engine.world import World
from vktrain.record.directory import SHADOW, RunDirectory
from vktrain.record.schema import Finding
from vktrain.shadow.figures import Figures, Observation
from vktrain.shadow.ledger import Ledger

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exhibit:
    """What only the rank that saw a failure can add to its alarm."""

    capsule: str | None = None
    rerun_failed: bool | None = None


@dataclass(frozen=True)
class Journal:
    ledger: Ledger
    world: World
    directory: RunDirectory | None

    def close_round(
        self, step: int, own: Sequence[Observation], exhibit: Callable[[Observation, Finding], Exhibit]
    ) -> list[Observation]:
        """Returns all ranks' observations. `exhibit` is asked about each new finding on this rank."""
        ledger, world = self.ledger, self.world
        sent = world.gather([vars(seen) | {"figures": vars(seen.figures)} for seen in own])
        observations = [
            Observation(**seen | {"figures": Figures(**seen["figures"]), "rank": rank})
            for rank, of_rank in enumerate(sent)
            for seen in of_rank
        ]
        new = ledger.enter(step, observations)
        alarms, findings = ledger.history.alarms, ledger.findings()
        with world.together():
            mine = [key for key in new if alarms[key].observation.rank == world.rank]
            exhibits = {key: vars(exhibit(alarms[key].observation, findings[key])) for key in mine}
            self._write(self._rows(step, observations))
        if new:
            for of_rank in world.gather(exhibits):
                alarms.update({key: replace(alarms[key], **found) for key, found in of_rank.items()})
            key, cause = next(iter(ledger.findings().items()))
            if key in new and world.leads:
                log.error("FAIL  step %d, rank %d: %s", cause.step, cause.rank, cause.message)
        return observations

    def skip_round(self, step: int, why: str) -> None:
        self._write([{"step": step, "skipped": why}])

    def _rows(self, step: int, observations: list[Observation]) -> list[dict[str, Any]]:
        def place(seen: Observation) -> dict[str, Any]:
            return {"check": seen.check, "rank": seen.rank, "where": seen.where, "op": seen.op, "call": seen.call}

        def figures(seen: Observation) -> dict[str, Any]:
            score = max(self.ledger.contract.scores(seen).values(), default=0.0)
            values = vars(seen.figures) | {"direction": seen.direction, "score": score}
            return {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in values.items()}

        return [
            {"step": step, **key, "tensors": {seen.tensor: figures(seen) for seen in group}}
            for key, group in itertools.groupby(observations if self.world.leads else [], place)
        ]

    def _write(self, rows: list[dict[str, Any]]) -> None:
        if self.directory and self.world.leads:
            self.directory.append(SHADOW, rows)

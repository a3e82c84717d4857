"""A run directory as a whole: how the run ended, whether its records agree, and what verdict they support.

A damaged record is noted, not raised, so that the rest of the run can still be shown.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vktrain.errors import VktrainError
from vktrain.record import schema
from vktrain.record.checkpoint import checkpoint_path, checkpoint_steps, open_checkpoint
from vktrain.record.checksums import CHECKSUMS, arrays_sha256, checksum_errors, record_checksums, windows_sha256
from vktrain.record.directory import WINDOWS, RunDirectory
from vktrain.record.files import collect_errors
from vktrain.record.jsonl import METRICS, StepMetrics, read_step_metrics
from vktrain.record.schema import Evaluation, Finding, RunRecord, ShadowSummary, Summary, Verdict
from vktrain.record.verdict import EDITED, amend

# How far two honest scorings of the same weights may lie apart, as a share of the loss: the root mean square over
# windows. Two FP32 implementations were measured within 4e-7, and BF16 at 6e-4 from FP32.
_FP32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 1e-2


@dataclass(frozen=True)
class Score:
    """A model's loss on each evaluation window."""

    losses_N: np.ndarray
    windows_sha256: str
    #: The step that the weights are of, if they are a run's.
    step: int | None
    #: None if the windows were not looked for in the training text.
    audit: schema.Audit | None
    device: str
    #: Whether anything was rounded to less than FP32.
    rounded: bool

    @property
    def loss(self) -> float:
        return float(self.losses_N.mean())

    def gap_to(self, other: "Score") -> float:
        return float(np.sqrt(np.mean((self.losses_N - other.losses_N) ** 2)))

    def reproduces(self, recorded: "Score") -> bool:
        """Whether rounding explains the gap to another scoring of the same weights and windows."""
        tolerance = _ROUNDED_TOLERANCE if self.rounded or recorded.rounded else _FP32_TOLERANCE
        return self.gap_to(recorded) <= tolerance * max(self.loss, 1.0)


def describe_device(provenance: Mapping[str, str], precision: str, fault: str | None = None) -> str:
    backend = provenance.get("backend", "an unnamed backend").rsplit(" (", 1)[0]
    chip = f" ({provenance['chip']})" if provenance.get("chip") else ""
    emulation = f", emulating {provenance['emulates']}" if provenance.get("emulates") else ""
    return f"{backend}{chip} in {precision}{emulation}" + (f", with the injected fault {fault}" if fault else "")


def is_rounded(provenance: Mapping[str, str], precision: str) -> bool:
    """Whether anything is rounded to less than FP32. A backend may declare that it does so with FP32 tensors."""
    return precision != "fp32" or any(key.startswith("formats.") and key.endswith("fp32") for key in provenance)


@dataclass(frozen=True)
class RunStatus:
    """How a run or an external loop ended."""

    name: str
    #: None if the run is still going, or was killed.
    summary: Summary | None
    #: Whether the shadow left alarms, which outlive a summary.
    alarmed: bool
    #: A sentence for each record that is not as the run left it.
    edits: tuple[str, ...]

    @property
    def shadow(self) -> Verdict:
        if self.alarmed or (self.summary and self.summary.shadow.findings):
            return "fail"
        return self.summary.shadow.verdict if self.summary else "unchecked"

    @property
    def shadow_reason(self) -> str:
        if self.summary and self.summary.shadow.findings:
            return self.summary.shadow.findings[0].message.removesuffix(".")
        if self.summary and not self.alarmed:
            return self.summary.shadow.reason.removesuffix(".")
        return "alarms.json holds a finding" if self.alarmed else "the run has no summary"


def read_status(folder: Path, name: str) -> RunStatus:
    directory, alarmed = RunDirectory(folder), False
    edits: list[str] = []
    if directory.is_closed():
        with collect_errors(edits):
            edits += checksum_errors(folder, record_checksums(folder))
    elif (folder / "summary.json").exists() and not directory.is_external_loop():
        edits.append(f"{CHECKSUMS} is missing, so an edit would go unnoticed")
    edits += [f"{record} was edited or damaged before the run ended" for record in directory.read_edited()]
    summary = directory.read_summary(edits)
    with collect_errors(edits):
        alarmed = directory.has_alarms()
    return RunStatus(name, summary, alarmed, tuple(edits))


@dataclass(frozen=True)
class RunOverview:
    """What a report or a model card shows of a run or an external loop, finished or not."""

    outline: schema.RunOutline
    #: None while a launch runs, and after it was killed.
    summary: Summary | None
    #: From alarms.json, which outlives a kill.
    alarms: tuple[Finding, ...]
    evaluation: Evaluation | None
    edits: tuple[str, ...]

    @property
    def shadow(self) -> ShadowSummary:
        """The shadow's summary, corrected: an alarm makes it fail, and only unedited records can pass."""
        if self.summary:
            shadow = self.summary.shadow
        elif self.outline.config.get("shadow.mode") == "off":
            shadow = ShadowSummary()
        else:
            shadow = ShadowSummary("inconclusive", "no fault has been found, but the checks have not been concluded")
        caveats, parent = [EDITED] if self.edits else [], self.outline.parent
        return amend(shadow, shadow.findings or self.alarms or (parent.findings if parent else ()), caveats)


def read_overview(folder: Path) -> RunOverview:
    directory, status = RunDirectory(folder), read_status(folder, folder.name)
    outline = directory.read_outline(status.summary.world_size if status.summary else 1)
    alarms = tuple(map(finding_of, (directory.read_alarms() or {}).values()))
    evaluation = directory.read_evaluation() if (folder / "eval.json").exists() else None
    return RunOverview(outline, status.summary, alarms, evaluation, status.edits)


def finding_of(alarm: schema.Alarm) -> Finding:
    seen = alarm.observation
    what = " ".join(filter(None, (seen.op or seen.check, seen.direction)))
    message = f"{what} ({seen.tensor}) in {seen.where} exceeded its limit."
    place = seen.check, seen.op, seen.direction, seen.where, seen.rank
    return Finding(alarm.step, *place, message, alarm.capsule, alarm.last_right or None)


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    status: RunStatus
    steps: StepMetrics
    #: The hash of the windows' content, or as recorded if their file cannot be read.
    windows_sha256: str
    #: None if the run has not been evaluated.
    recorded: Score | None
    #: Whether its final weights and its windows are there to be scored again.
    scorable: bool

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def seed(self) -> int:
        return self.record.config.seed

    @property
    def finished(self) -> bool:
        summary = self.status.summary
        return bool(summary and summary.status == "finished" and summary.steps == self.record.config.steps)

    @property
    def launches(self) -> list[schema.Start]:
        return _launches(self.record, len(self.steps))

    @property
    def devices(self) -> dict[str, int]:
        return devices_of(self.record, len(self.steps))

    @property
    def device(self) -> str:
        return ", then ".join(
            name + (f" from step {step:,}" if step > 1 else "") for name, step in self.devices.items()
        )


def devices_of(record: RunRecord, last: int) -> dict[str, int]:
    """Each device that trained a run or its ancestors up to step `last`, with its first step there."""
    config, found = record.config, dict(record.parent.devices if record.parent else {})
    for start in _launches(record, last):
        found.setdefault(describe_device(start.provenance, config.precision, config.fault), start.after_step + 1)
    return found


def _launches(record: RunRecord, last: int) -> list[schema.Start]:
    """The launches whose steps are in the weights. A later launch may have trained an earlier one's again."""
    starts = record.starts
    ends = [min([last, *(later.after_step for later in starts[at + 1 :])]) for at in range(len(starts))]
    return [start for start, end in zip(starts, ends, strict=True) if end > start.after_step] or [starts[-1]]


def read_run(folder: Path, name: str) -> Run:
    """Reads a run, recomputes what can be computed from its content, and notes where its records disagree."""
    directory = RunDirectory(folder)
    record, status = directory.read_run(), read_status(folder, name)
    if not record.starts:
        raise VktrainError(f"{folder / 'run.json'} is damaged: it names no launch.")
    errors: list[str] = []
    steps, summary = read_step_metrics(folder, errors), status.summary
    windows_NW = evaluation = None
    with collect_errors(errors):
        windows_NW = directory.read_eval_windows()
    sha256 = record.hashes.eval_windows if windows_NW is None else windows_sha256(windows_NW)
    if sha256 != record.hashes.eval_windows:
        errors.append(f"{WINDOWS} does not hold the windows that run.json names")
    scorable = not errors
    if summary and (summary.eval_loss is not None or summary.status == "finished"):
        with collect_errors(errors):
            evaluation = directory.read_evaluation()
        errors += _disagreements(summary, steps, evaluation, windows_NW)
        weight_errors = _weight_errors(folder, summary)
        errors, scorable = errors + weight_errors, scorable and not weight_errors
    else:
        scorable = False
    run = Run(folder, record, replace(status, edits=(*status.edits, *errors)), steps, sha256, None, scorable)
    if not evaluation or not _has_loss_per_window(evaluation, windows_NW):
        return run
    rounded = is_rounded(record.starts[-1].provenance, record.config.float_precision)
    score = Score(np.array(evaluation.losses), sha256, evaluation.step, record.audit, run.device, rounded)
    return replace(run, recorded=score)


def _has_loss_per_window(evaluation: Evaluation, windows_NW: np.ndarray | None) -> bool:
    return bool(evaluation.losses) and (windows_NW is None or len(evaluation.losses) == len(windows_NW))


def _disagreements(
    summary: Summary, steps: StepMetrics, evaluation: Evaluation | None, windows_NW: np.ndarray | None
) -> Iterator[str]:
    if len(steps) != summary.steps:
        yield f"{METRICS} has {len(steps):,} steps, and summary.json says {summary.steps:,}"
    elif len(steps) and steps.loss[-1] != summary.loss:
        yield f"the last loss in {METRICS} is not that in summary.json"
    if evaluation is None:
        return
    if not _has_loss_per_window(evaluation, windows_NW):
        yield "eval.json does not hold one loss for each window"
    elif not math.isclose(float(np.mean(evaluation.losses)), summary.eval_loss or 0.0, rel_tol=1e-12):
        yield "the mean of the losses in eval.json is not the eval_loss in summary.json"
    if evaluation.step != summary.steps:
        yield f"eval.json is of step {evaluation.step:,}, and summary.json of step {summary.steps:,}"


def _weight_errors(folder: Path, summary: Summary) -> list[str]:
    errors: list[str] = []
    checkpoints = RunDirectory(folder).checkpoints
    stored, path = checkpoint_steps(checkpoints), checkpoint_path(checkpoints, summary.steps)
    if summary.steps not in stored:
        return [f"the checkpoint of step {summary.steps:,} is missing"]
    if stored[-1] > summary.steps:
        return [f"there is a checkpoint of step {stored[-1]:,}, which the run did not reach"]
    with collect_errors(errors):
        if arrays_sha256(open_checkpoint(path).tensors("model")) != summary.weights_sha256:
            errors.append(f"the weights of step {summary.steps:,} are not those that summary.json names")
    return errors

"""What the files of a run directory hold. docs/run-directory.md describes each field."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vktrain.config.schema import Config
from vktrain.errors import counted
from vktrain.io.snapshots import Snapshot

Verdict = Literal["pass", "fail", "inconclusive", "unchecked"]
Direction = Literal["forward", "backward"]
Status = Literal["finished", "interrupted", "failed"]
# "broken": NaN, infinity or a wrong shape that the control does not share. "unjudged": the control or the
# reference is not finite either, so there is nothing to compare with.
Standing = Literal["measured", "broken", "unjudged"]


@dataclass(frozen=True)
class Hashes:
    initial_weights: str
    train_tokens: str
    eval_windows: str
    tokenizer: str


@dataclass(frozen=True)
class Start:
    """One launch of the run: the first, or a resume."""

    after_step: int
    world_size: int
    changed: dict[str, Any]
    provenance: dict[str, str]
    engine: str = "ddp"


@dataclass(frozen=True)
class Audit:
    """The result of the search for the evaluation windows in the training tokens."""

    #: Windows that were looked for, and those of them that were found, and so dropped.
    checked: int
    seen: int


@dataclass(frozen=True)
class SourceOrder:
    """One source's order of windows, and how many of them the steps before a `DataOrder` took."""

    #: The hash of its tokens.
    sha256: str
    weight: int
    #: With the seed and the epoch, it keys the permutation.
    stream: int
    taken: int = 0


@dataclass(frozen=True)
class DataOrder:
    """All that decides the windows of the steps after `after_step`."""

    seed: int
    seq_len: int
    batch_size: int
    #: The run's own sources, and then, with a weight of 0, those that only its ancestors had.
    sources: tuple[SourceOrder, ...]
    after_step: int = 0
    #: The windows of all steps up to that one.
    position: int = 0


@dataclass(frozen=True)
class Finding:
    step: int
    check: str
    op: str | None
    direction: Direction | None
    where: str
    rank: int
    message: str
    capsule: str | None = None
    #: The last step at which the same check found that place right.
    last_right_step: int | None = None


@dataclass(frozen=True)
class Parent:
    """The checkpoint that a branch took over, and what was known of the steps in it."""

    run: str
    step: int
    #: The hash of the checkpoint's files.
    checkpoint_sha256: str
    #: Each device that trained those steps, with its first one.
    devices: dict[str, int]
    verdict: Verdict
    #: The tokens of those steps.
    tokens: int
    #: Whether a shadow has watched all of them, and has come to a verdict.
    is_checked: bool
    #: A fault that was injected into the parent or an ancestor.
    fault: str | None = None
    #: The faults in those steps, and the reasons to doubt them.
    findings: tuple[Finding, ...] = ()
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json."""

    config: Config
    hashes: Hashes
    starts: tuple[Start, ...]
    audit: Audit | None = None
    #: What the run read from the Hugging Face hub.
    hub: tuple[Snapshot, ...] = ()
    #: The records that a launch found edited or damaged, and went on with.
    edited: tuple[str, ...] = ()
    #: None in format 1.
    order: DataOrder | None = None
    parent: Parent | None = None

    @property
    def inherited_steps(self) -> int:
        return self.parent.step if self.parent else 0


@dataclass(frozen=True)
class RunOutline:
    """The part of run.json that a run and an external loop have in common."""

    #: Whether a `vktrain.Shadow` wrote it.
    external: bool
    #: By dotted key.
    config: dict[str, Any]
    hashes: dict[str, str]
    starts: tuple[Start, ...]
    parent: Parent | None = None

    @property
    def steps_before_shadow(self) -> int:
        """The steps that were trained before a resume turned the shadow on, or by a parent that was not checked."""
        turned_on = [start.after_step for start in self.starts[bool(self.parent) :] if "shadow.mode" in start.changed]
        return max([*turned_on, self.parent.step if self.parent and not self.parent.is_checked else 0])

    @property
    def fault(self) -> str | None:
        """The fault that was injected into the run or an ancestor."""
        return self.config.get("fault") or (self.parent.fault if self.parent else None)

    def tokens_until(self, step: int) -> int | None:
        """The tokens of the steps up to `step`, if that is known. A parent may have had another batch."""
        batch_size, seq_len, parent = self.config.get("batch_size"), self.config.get("seq_len"), self.parent
        if not (isinstance(batch_size, int) and isinstance(seq_len, int)):
            return None
        return parent.tokens + (step - parent.step) * batch_size * seq_len if parent else step * batch_size * seq_len


@dataclass(frozen=True)
class Evaluation:
    """The content of eval.json: each window's loss, in the order of eval_windows.safetensors."""

    step: int
    losses: tuple[float, ...]
    twin: "TwinEvaluation | None" = None


@dataclass(frozen=True)
class TwinEvaluation:
    """Both models' window losses at the twin's last step."""

    step: int
    losses: tuple[float | None, ...]
    twin_losses: tuple[float | None, ...]


@dataclass(frozen=True)
class Coverage:
    """The steps, ranks and parts that one kind of check saw, and the parts that it did not."""

    rounds: int
    first_step: int | None
    last_step: int | None
    ranks: tuple[int, ...]
    checked: tuple[str, ...]
    unchecked: tuple[str, ...]


@dataclass(frozen=True)
class Depths:
    """How many steps the shadow watched, and how many of them had each depth of check."""

    steps: int
    invariants: int
    spot_checks: int
    replays: int
    #: The most steps in a row in which some block had no full replay.
    longest_without_replay: int
    #: The replays that a cheaper depth called for.
    called_replays: int = 0
    #: The highest value of an invariant, as a share of what is gross.
    highest_invariant_score: float = 0.0

    def __str__(self) -> str:
        spots = f"{self.spot_checks:,}"
        cheaper = f"{self.invariants:,} had invariants, {spots}" if self.invariants else f"{spots} had"
        return (
            f"Of {counted(self.steps, 'step')}, {cheaper} a spot check "
            f"and {self.replays:,} a full replay of some or all blocks; no block went more than "
            f"{counted(self.longest_without_replay, 'step')} without one"
        )


@dataclass(frozen=True)
class TwinSummary:
    steps: int
    mean_gap: float | None
    max_gap: float | None
    eval_loss: float | None
    windows: int
    difference: float | None
    se: float | None
    seconds: float
    #: The mean share of a step's picks of experts that were not the run's.
    routing_differs: float | None = None


@dataclass(frozen=True)
class ShadowSummary:
    verdict: Verdict = "unchecked"
    reason: str = "the shadow was off"
    checks: int = 0
    overhead: float = 0.0
    pearson: float | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    coverage: dict[str, Coverage] = field(default_factory=dict)
    contract_sha256: str | None = None
    twin: TwinSummary | None = None
    depths: Depths | None = None


@dataclass(frozen=True)
class ProductCost:
    """What quantizing has cost one product of one linear, on a sample of its rows."""

    layer: str
    weight: str
    product: Literal["out", "dx", "dweight"]
    #: The relative L2 error against the product of the unquantized operands.
    error: float
    #: By operand, the share of values at the format's largest magnitude, and of those that became zero.
    saturated: dict[str, float]
    vanished: dict[str, float]


@dataclass(frozen=True)
class Quantization:
    """How a recipe such as FP8 was computed, and what its format cost at `step` on rank 0."""

    base_precision: str
    emulated: bool
    kernel: str | None
    step: int | None = None
    products: tuple[ProductCost, ...] = ()


@dataclass(frozen=True)
class Summary:
    """The content of summary.json."""

    status: Status
    steps: int
    world_size: int
    engine: str
    backend: str
    parameters: int
    out: str
    precision: str
    compiled: bool
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_s: float | None = None
    weights_sha256: str | None = None
    fault: str | None = None
    error: str | None = None
    #: The step at which a loss, gradient or weight became NaN or infinite, if that is the error.
    diverged_at: int | None = None
    #: "SIGTERM" or "SIGINT", if one reached any rank during this launch.
    signal: str | None = None
    #: What the backend counted during this launch, over all ranks.
    counters: dict[str, int] = field(default_factory=dict)
    shadow: ShadowSummary = ShadowSummary()
    #: The steps that applied no update, since their FP16 gradient overflowed. None if they were not counted.
    skipped_steps: int | None = None
    #: Empty unless the evaluation windows are from several sources.
    eval_loss_by_source: dict[str, float] = field(default_factory=dict)
    quantization: Quantization | None = None
    #: By layer, each expert's picks in the last step, over their mean.
    expert_load: dict[str, tuple[float, ...]] | None = None


@dataclass(frozen=True)
class ErrorMetrics:
    """A tensor's errors. `error` is relative L2, and `peak` the worst element's, relative to the sizes around it."""

    standing: Standing = "measured"
    elements: int = 1
    dtype: str = "float32"
    error: float = 0.0
    control_error: float = 0.0
    peak: float = 0.0
    control_peak: float = 0.0
    #: How much the tensor is scaled along the reference: about 0 for rounding, -0.01 for a 1% shrink.
    slope: float = 0.0
    control_slope: float = 0.0
    #: The standard error that the control's rounding gives a slope.
    slope_noise: float = 0.0
    #: The L2 norm of the reference.
    norm: float = 0.0


@dataclass(frozen=True)
class Observation:
    """One tensor of one check, on one rank. All but `figures` name the series that it belongs to."""

    check: str
    op: str | None
    direction: Direction | None
    where: str
    tensor: str
    figures: ErrorMetrics
    #: Which of the block's calls to this op, from 1.
    call: int = 0
    rank: int = 0
    #: The block's weight that the op was given.
    weight: str | None = None
    #: The step that it is of, if it is entered at a later one.
    step: int | None = None
    #: How many terms 16-bit matmuls summed, one after the other, to give each element.
    terms: int = 0
    #: The finding's own sentence, where the figures do not tell what is wrong.
    says: str = ""


@dataclass(frozen=True)
class Alarm:
    """The first and strongest case of a kind of failure, and everywhere else that it was seen."""

    step: int
    observation: Observation
    statistic: str
    places: tuple[str, ...]
    ranks: tuple[int, ...]
    #: What an eager rerun of the block showed, for a block's failure.
    rerun_failed: bool | None = None
    capsule: str | None = None
    #: Sentences on the call's shapes, and on where in the tensor the error lies.
    detail: str = ""
    #: The last step at which the same check found that place right, or 0.
    last_right: int = 0

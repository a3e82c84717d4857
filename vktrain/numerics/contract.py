"""Reads contract.yaml, the one place that holds limits, and scores error metrics against it."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from vktrain.config.parse import Count, NonNegative, Positive, parse_as
from vktrain.errors import VktrainError
from vktrain.numerics.ops import OPS
from vktrain.record.files import json_sha256, without_format
from vktrain.record.schema import ErrorMetrics, Observation

FORMAT = 1
PATH = Path(__file__).with_name("contract.yaml")


@dataclass(frozen=True)
class Sampling:
    """How much evidence the checks gather."""

    follow_ups: Count
    alike_calls: Count
    replay_elements: Count
    host_slice: Count
    host_always_flops: Positive
    host_most_flops: Positive
    spot_tokens: Count
    spot_elements: Count
    spot_whole_elements: Count
    spot_slice: Count
    product_slice: Count
    product_layers: Count
    shard_elements: Count
    evaluation_windows: Count
    bench_steps: Count
    verify_draws: Count
    verify_tokens: Count
    verify_vocabulary: Count
    verify_fp16_loss_scale: Positive


@dataclass(frozen=True)
class ScheduleRules:
    """When each depth is due, and how `shadow.budget` thins that."""

    spot_flops: Positive
    most_spot_interval: Count
    replay_interval: Count
    wiring_interval: Count
    spot_share: Positive
    longest_wait: Count
    free_spot_seconds: Positive
    spent_share: Positive
    least_recording_bytes: Count


@dataclass(frozen=True)
class InvariantLimits:
    """In units of the format's rounding error, times what healthy replays have shown to be usual."""

    peak_per_rms: Positive
    suspicious: Positive
    noisy: Positive
    most_imbalance: Positive
    recent_decay: Positive
    recent_share: Positive
    above_recent: Positive
    gross: Positive
    slope_drift: Positive
    slope_alarm: Positive
    most_usual: Positive
    usual_per_control_error: Positive
    forgetting: Positive
    recipe_units: dict[str, Positive]


@dataclass(frozen=True)
class Limits:
    """Multiples of the control's error: for the L2 error, the largest error, and the slope."""

    size: Positive
    peak: Positive
    bias: Positive
    reason: str
    floor: NonNegative = 0.0


@dataclass(frozen=True)
class ExternalLimits:
    """The constants that only the shadow of an external loop uses."""

    typical_rounding: Positive
    perturbation_pairs: Count
    fp32_perturbation: Positive
    updates_to_wait: Count
    max_static_steps: Count
    memory_share: Positive
    free_layouts: Count
    gradient_elements: Count
    loss_calls: Count
    near_tie: Positive
    most_skips: Count
    least_clip_threshold: Positive
    least_telling_scale: Positive
    factor_roundings: Positive
    collective_elements: Count
    state_elements: Count
    whole_update_on_host: Count
    whole_update_elements: Count


@dataclass(frozen=True)
class Contract:
    """Every limit and sample size behind a `pass`, `fail` or `inconclusive`."""

    alarm: Positive
    slope_standard_errors: Positive
    few_elements: Positive
    uninformative_error: Positive
    logit_margin: Positive
    noise_roundings: Positive
    spot_alarm: Positive
    shrink_per_term: Positive
    shrink_spread: Positive
    iteration_error: Positive
    near_tie: Positive
    short_sum_error: Positive
    short_sum_shrink: Positive
    short_sum_peak: Positive
    floors: dict[str, Positive]
    limits: dict[str, Limits]
    external: ExternalLimits
    sampling: Sampling
    schedule: ScheduleRules
    invariants: InvariantLimits
    sha256: str = ""

    def control_error(self, observation: Observation) -> float:
        """The error that rounding explains."""
        return max(observation.figures.control_error, self._floor(observation))

    def scores(self, observation: Observation) -> dict[str, float]:
        """Each statistic as a multiple of its limit. Healthy scores are below 1."""
        figures, limits = observation.figures, self._limits(observation)
        if figures.standing != "measured":
            return {"broken": math.inf} if figures.standing == "broken" else {}
        explained = self.control_error(observation)
        slack = 1 + self.few_elements / math.sqrt(figures.elements)
        most_shrink = self.shrink_per_term * observation.terms
        bias = _beyond_control(figures, most_shrink) / (
            limits.bias * slack * explained + self.slope_standard_errors * figures.slope_noise
        )
        # A shrink is uneven, and so is an error too. Only as much is excused as was seen.
        excused = self.shrink_spread * min(max(-figures.slope, 0.0), most_shrink)
        return {
            "size": figures.error / (limits.size * slack * explained + excused),
            "peak": figures.peak
            / (limits.peak * slack * max(figures.control_peak, self._floor(observation)) + excused),
            "large": max(bias, 0.0),
            "small": max(-bias, 0.0),
        }

    def can_detect(self, figures: ErrorMetrics) -> bool:
        """Whether the control is close enough to the reference for a fault to show."""
        return figures.standing != "unjudged" and figures.control_error < self.uninformative_error

    def score(self, observation: Observation) -> float:
        """The highest of its scores."""
        return max(self.scores(observation).values(), default=0.0)

    def exceeded_by(self, observation: Observation) -> bool:
        return self.score(observation) > 1

    def _limits(self, observation: Observation) -> Limits:
        if observation.check == "op" and observation.op in OPS:
            return self.limits[OPS[observation.op].limits]
        specific = f"{observation.check}.{observation.op or observation.direction}"
        return self.limits.get(specific) or self.limits[observation.check]

    def _floor(self, observation: Observation) -> float:
        return max(self.floors[observation.figures.dtype], self._limits(observation).floor)


@functools.cache
def load_contract(path: Path = PATH) -> Contract:
    """The contract. The file states its own checksum, so that neither damage nor an edit changes a verdict unseen."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise VktrainError(f"the contract {path} cannot be read: {error}\nReinstall vktrain.") from None
    content = without_format(content, FORMAT, path)
    stated = content.pop("sha256", None)
    try:
        contract = parse_as(Contract, _values(content))
    except VktrainError as error:
        raise VktrainError(f"the contract {path} is damaged: {error}\nReinstall vktrain.") from None
    actual = json_sha256(content)
    if stated != actual:
        raise VktrainError(
            f"the contract {path} is damaged, or was edited: its content has sha256 {actual}.\n"
            "Reinstall vktrain, or put that hash in the file if the edit is yours."
        )
    return replace(contract, sha256=actual)


def _values(node: Any) -> Any:
    """The file's content, with each constant that stands beside its reason reduced to its value."""
    if not isinstance(node, dict):
        return node
    return node["value"] if set(node) == {"value", "reason"} else {key: _values(item) for key, item in node.items()}


def _beyond_control(figures: ErrorMetrics, most_shrink: float) -> float:
    """The part of the slope that lies outside the range from zero to the control's slope, and a shrink below that."""
    low, high = sorted((0.0, figures.control_slope))
    return figures.slope - min(max(figures.slope, low - most_shrink), high)

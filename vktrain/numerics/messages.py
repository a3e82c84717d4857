"""Puts observations into sentences."""

import re
from collections.abc import Iterable, Sequence

from vktrain.errors import listing
from vktrain.numerics.ops import OPS
from vktrain.record.schema import Observation

#: The `tensor` of observations that compare no values.
TOKENS, INCOMING_GRADIENT, RECOMPUTATION = "tokens", "incoming gradient", "recomputation"
RANK_SUM, RERUN, PRODUCTS, PICKS = "sum over ranks", "rerun", "quantized products", "picks"
# A slope is the story when it accounts for this share of the error.
_MOSTLY_SLOPE = 0.7


def kind(seen: Observation) -> str:
    """The check, op and direction. Failures of one kind make one finding, wherever they occur."""
    return " ".join(filter(None, (seen.check, seen.op, seen.direction)))


def series(seen: Observation) -> str:
    return f"{_subject(seen)}{f', call {seen.call},' if seen.call else ''} on rank {seen.rank}"


def failure(seen: Observation, statistic: str, explained: float) -> str:
    figures, subject = seen.figures, _subject(seen)
    if seen.says:
        return seen.says
    if seen.check == "replicas":
        return f"{subject} differ from those of the other ranks."
    if seen.check == "invariants":
        if seen.tensor == RERUN:
            return "the step gave NaN or infinity, and a rerun of it did not: look for transient corruption."
        if seen.tensor == PICKS:
            advice = "look at the sort by expert, or for transient corruption"
            return f"a token went to a wrong expert in {seen.where}, and no replay shows that: {advice}."
        what = f"is {'off' if seen.tensor == RANK_SUM else 'broken'} by {_percent(figures.error)}"
        what = "differs from the first" if seen.tensor == RECOMPUTATION else what
        return f"{subject} {what}, and no replay repeats or explains that: look for transient corruption."
    if seen.tensor == INCOMING_GRADIENT:
        return f"{seen.op} backward in {_place(seen)} wrote to its incoming gradient, which other ops still need."
    if (seen.where, seen.tensor) == ("model", TOKENS):
        return "the model was given other tokens or targets than the batch holds."
    if statistic == "broken":
        return f"{subject} is NaN, infinite or of the wrong shape, and the control's is not."
    if statistic == "not zero":
        return f"{subject} should be zero, and is not."
    if abs(figures.slope) >= _MOSTLY_SLOPE * figures.error or (statistic in ("large", "small") and figures.error < 0.1):
        size = f"{_percent(abs(figures.slope))} too {'large' if figures.slope > 0 else 'small'}"
        if abs(figures.slope) <= explained:
            return f"{subject} is {size}; rounding errors are larger ({_percent(explained)}), but have no direction."
        return f"{subject} is {size}; rounding explains {_percent(explained)}."
    if statistic == "peak" and figures.error < 2 * explained:
        return (
            f"{subject} has an element that is off by {_percent(figures.peak)}; "
            f"rounding explains {_percent(figures.control_peak)}."
        )
    return f"{subject} is off by {_percent(figures.error)}; rounding explains {_percent(explained)}."


def stale_weight(seen: Observation, is_compiled: bool = False) -> str:
    weight = f"the quantized weight that the {seen.direction} pass used in {_place(seen)}"
    if is_compiled:
        return f"{weight} is stale, or quantize is wrong when compiled: eagerly it makes something else of that weight."
    return f"{weight} is stale: it is not what quantize makes of that weight now."


def elsewhere(seen: Observation, places: Sequence[str], on_ranks: Sequence[int]) -> str:
    others = [place for place in places if place != seen.where]
    where = [f"in {listing(others)}"] if others else []
    if other_ranks := [rank for rank in on_ranks if rank != seen.rank]:
        where.append(f"on {ranks(other_ranks)}")
    return f" Also seen {' and '.join(where)}." if where else ""


def diagnosis(seen: Observation, ops_checked: bool, rerun_failed: bool | None) -> str:
    """Advice on where to look when the first finding names no op."""
    if seen.check not in ("block", "step") or not ops_checked:
        return ""
    if seen.check == "step":
        lead = "what lies between blocks: targets, tied weights, loss scaling and accumulation"
    elif rerun_failed is None:
        lead = "the code of this module itself"
    elif rerun_failed:
        lead = "the block's wiring and its RoPE tables: an eager rerun has the same error"
    else:
        lead = "the compiler, state that kernels keep, or corruption that comes and goes: an eager rerun is right"
    return (
        " No single op is wrong, and the control does not show this error, so it is not the precision policy."
        f" Look at {lead}."
    )


def policy(step: int, seen: Observation) -> str:
    figures = seen.figures
    if figures.standing == "unjudged":
        what = "could not be judged, because the control's is NaN or infinite"
    else:
        what = f"is off by {_percent(figures.error)}, and the control by {_percent(figures.control_error)}"
    return f"step {step}: {_subject(seen)} {what}. That is the precision policy or the recipe, not the chip."


def ranks(numbers: Iterable[int]) -> str:
    names = [str(number) for number in numbers]
    return f"rank{'s' if len(names) > 1 else ''} {listing(names)}"


def natural_order(name: str) -> str:
    """A key that sorts layers.2 before layers.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _subject(seen: Observation) -> str:
    if seen.check == "op":
        return f"{seen.op} {seen.direction}{f' ({seen.tensor})' if seen.tensor != 'out' else ''} in {_place(seen)}"
    if seen.check == "block" and seen.tensor in OPS["rope"].tables:
        return f"the RoPE table ({seen.tensor}) of {seen.where}"
    if seen.check == "block":
        return f"the {seen.direction} pass{f' ({seen.tensor})' if seen.tensor != 'out' else ''} of {seen.where}"
    if seen.check == "replicas":
        return f"the weights of {seen.where}"
    if seen.tensor == RECOMPUTATION:
        return f"the second forward pass of {seen.where}, under activation checkpointing,"
    if seen.tensor == RANK_SUM:
        return f"the sum over passes and ranks of the gradient of {seen.where}"
    if seen.check == "invariants":
        return f"the identity between the gradients of {seen.tensor} in {seen.where}"
    if seen.where == "model":
        return f"the {seen.tensor}"
    if seen.check == "evaluation":
        return f"the evaluation's routing in {seen.where}"
    name = f"{seen.where}.{seen.tensor}".lstrip(".")
    return {
        "step": f"the {'sum over micro-batches of the ' if seen.op else ''}gradient of {name}",
        "reduce": f"the sum over ranks of the gradient of {name}",
        "update": f"the update of {name}",
    }[seen.check]


def _place(seen: Observation) -> str:
    """The block, and the op's weight there unless it is the block's only one of its kind."""
    return f"{seen.where}.{seen.weight}" if seen.weight and seen.weight != "weight" else seen.where


def _percent(share: float) -> str:
    percent = 100 * share
    return f"{percent:.2g}%" if percent < 10 else f"{percent:.0f}%" if percent < 1e5 else f"{percent:.1e}%"

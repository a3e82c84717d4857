"""The error of each expert's own part of a result.

In the whole tensor, one expert of 128 that is 1% off is lost in the others' rounding, and a rarely picked one may be
far more. Yet the optimizer gives every expert a step of the same size, however small its gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.numerics.call import elements_at_once
from vktrain.numerics.contract import load_contract
from vktrain.numerics.messages import failure
from vktrain.numerics.metrics import as_rows, measure
from vktrain.record.schema import ErrorMetrics, Observation


def with_worst_expert(
    whole: Observation, tensors: Sequence[Tensor], picks: Sequence[int], is_stack: bool
) -> Observation:
    """The observation of the expert that is most wrong, if it exceeds a limit by more than the `whole` does.

    `tensors` are the result, the reference and the control. They have a row for each of an expert's `picks`, or else
    are a stack of the experts' matrices.
    """
    contract, sides = load_contract(), [as_rows(tensor) for tensor in tensors]
    if not contract.can_detect(whole.figures) or contract.score(whole) >= contract.alarm:
        return whole
    heights = [len(sides[0]) // len(picks)] * len(picks) if is_stack else list(picks)
    sums = [part.sum(0).tolist() for part in _row_sums(*sides).split(heights)]
    estimates = [
        _estimate(whole.figures, height * sides[0].shape[1], *own) for height, own in zip(heights, sums, strict=True)
    ]
    # In a block, all that an expert gets from a token has the error of one gate, which the control may lack by chance.
    least = max(figures.control_error for figures in estimates) if whole.check == "block" else 0.0

    def observed(expert: int, figures: ErrorMetrics) -> Observation:
        if whole.check == "block" and picks[expert]:
            error, peak = max(figures.control_error, least), max(figures.control_peak, least)
            figures = replace(figures, elements=picks[expert], control_error=error, control_peak=peak)
        # A matrix's gradient is a sum over its own expert's rows.
        terms = min(whole.terms, picks[expert]) if whole.op and is_stack else whole.terms
        return replace(whole, figures=figures, terms=terms)

    scores = [contract.score(observed(*pair)) for pair in enumerate(estimates)]
    for expert in sorted((e for e, score in enumerate(scores) if score > 1), key=scores.__getitem__, reverse=True):
        seen = observed(expert, measure(*(rows.split(heights)[expert] for rows in sides)))
        if contract.can_detect(seen.figures) and contract.score(seen) > max(1, contract.score(whole)):
            return replace(seen, says=_sentence(seen, expert, picks[expert]))
    return whole


def _row_sums(got: Tensor, reference: Tensor, control: Tensor) -> Tensor:
    """For each row, on the host: the reference's squares, and each side's error times itself and the reference."""
    step, wide = max(1, elements_at_once(reference.device) // 4 // reference.shape[1]), reference.dtype
    found = []
    for own, right, rounded in zip(*(rows.split(step) for rows in (got, reference, control)), strict=True):
        misses = [(side.to(wide) - right).float() for side in (own, rounded)]
        pairs = [(right.float(),) * 2, *((miss, other) for miss in misses for other in (miss, right.float()))]
        found.append(torch.stack([(one * other).sum(1) for one, other in pairs], 1))
    return torch.cat(found).cpu().double()


def _estimate(whole: ErrorMetrics, elements: int, energy: float, *sums: float) -> ErrorMetrics:
    """An expert's figures but for its peak and its slope's noise. Any error in what should be zero counts as 1."""
    squares, slope, control_squares, control_slope = (total / (energy or sums[0] or 1) for total in sums)
    return ErrorMetrics(
        elements=max(1, elements),
        dtype=whole.dtype,
        error=math.sqrt(squares),
        control_error=math.sqrt(control_squares),
        slope=slope,
        control_slope=control_slope,
    )


def _sentence(seen: Observation, expert: int, picks: int) -> str:
    contract = load_contract()
    scores = contract.scores(seen)
    statistic = max(scores, key=scores.__getitem__) if seen.figures.norm else "not zero"
    tokens = f"{picks:,} token{'s' * (picks > 1)}" if picks else "no token"
    return f"for expert {expert}, which has {tokens}, {failure(seen, statistic, contract.control_error(seen))}"

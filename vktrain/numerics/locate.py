"""Where an error lies: in which call, and where in the tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.backend.formats import DTYPES
from vktrain.backend.quantization import QUANTIZED_DTYPES
from vktrain.errors import listing
from vktrain.numerics.call import Results, Tensors
from vktrain.numerics.call_site import ReplayResult
from vktrain.numerics.metrics import aligned
from vktrain.numerics.ops import OPS
from vktrain.record.schema import Observation

# An error lies in some rows if they hold this much of it, and are at most that much of the tensor.
_SHARE_OF_ERROR, _SHARE_OF_TENSOR = 0.9, 0.25
_AXES = {
    1: ("element",),
    2: ("row", "column"),
    3: ("sequence", "position", "column"),
    4: ("sequence", "head", "position", "column"),
}
_AXES_WITH_EXPERTS = _AXES | {3: ("expert", "row", "column")}


def describe_call(replayed: ReplayResult, seen: Observation) -> str:
    """Sentences on a failed call's shapes and dtypes, and on where the error lies in the tensor that was `seen`."""
    site, call = replayed.site, replayed.call
    shown = {name: call.inputs[name] for name in site.arguments if name in call.inputs and name not in site.tables}
    seen = replace(
        seen, tensor={site.label("forward", name)[1]: name for name in call.outputs}.get(seen.tensor, seen.tensor)
    )
    return describe_results(shown, seen, call.results(), replayed.reference, replayed.control)


def describe_results(shown: Tensors, seen: Observation, *sides: Results) -> str:
    """`describe_call` from the inputs to name, and the live, reference and control results."""
    operands = [f"{name} {' x '.join(map(str, t.shape)) or 'a scalar'} in {_dtype(t)}" for name, t in shown.items()]
    axes = _AXES_WITH_EXPERTS if seen.op in OPS and OPS[seen.op].picks else _AXES
    where = [
        describe_location(got, right, control, axes)
        for _, name, (got, right, control) in aligned(*sides)
        if name == seen.tensor
    ]
    return " ".join([f"The call had {listing(operands)}.", *filter(None, where)])


def _dtype(tensor: Tensor) -> str:
    names = {dtype: name.upper() for name, dtype in (DTYPES | QUANTIZED_DTYPES).items()}
    return names.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))


def worst_index(got: Tensor, reference: Tensor) -> tuple[int, ...]:
    """The index of the element with the largest error."""
    flat = _squared_error(got, reference).argmax().cpu()
    return tuple(map(int, torch.unravel_index(flat, reference.shape)))


def describe_location(
    got: Tensor, reference: Tensor, control: Tensor, axes: Mapping[int, Sequence[str]] = _AXES
) -> str:
    """A sentence on the rows, columns or heads that hold the error beyond the control's."""
    if got.shape != reference.shape or reference.ndim not in axes:
        return ""
    errors = [_squared_error(got, reference), _squared_error(control, reference), reference.float().square()]
    places, least_share = [], 1.0
    for axis, noun in enumerate(axes[reference.ndim]):
        error, explained, energy = (t.movedim(axis, 0).reshape(t.shape[axis], -1).sum(1).cpu().double() for t in errors)
        excess, order = (error - explained).clamp(min=0).sort(descending=True)
        shares = excess.cumsum(0) / excess.sum()
        # Places that are about as wrong as those that make up most of the error belong with them.
        enough = min(int((shares < _SHARE_OF_ERROR).sum()), len(order) - 1)
        count = int((excess >= excess[enough] / 4).sum())
        # Where the values themselves lie, an error that is spread evenly lies too.
        holds_the_values = energy[order[:count]].sum() > 2 * _SHARE_OF_TENSOR * energy.sum()
        if 0 < count <= max(1, _SHARE_OF_TENSOR * len(order)) < len(order) and not holds_the_values:
            places.append(_name(noun, sorted(order[:count].tolist()), len(order)))
            least_share = min(least_share, float(shares[count - 1]))
    if not places:
        return "The error is spread over the whole tensor."
    return f"{least_share:.0%} of the error lies in {', and in '.join(places)}."


def _squared_error(got: Tensor, reference: Tensor) -> Tensor:
    """NaN counts as the largest error."""
    return (got.to(reference.dtype) - reference).float().square_().nan_to_num_(1e30, 1e30)


def _name(noun: str, indices: list[int], size: int) -> str:
    first, last = indices[0], indices[-1]
    if first == last:
        return f"the last {noun} ({last})" if last == size - 1 else f"{noun} {first} of {size}"
    is_run = last - first < 1.25 * len(indices)
    return f"{noun}s {f'{first} to {last}' if is_run else listing(list(map(str, indices)))} of {size}"

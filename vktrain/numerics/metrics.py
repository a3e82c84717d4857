"""How far a tensor is from the reference, and in which direction, beside the same for the control.

Tensors are measured on their own device, a few rows at a time.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.numerics.call import Results, elements_at_once, row_checksums
from vktrain.numerics.contract import load_contract
from vktrain.record.schema import Direction, ErrorMetrics

# With a mean square above the first and a sum below the second, FP32 can square a value times its rounding error.
_SAFE_ENERGY = (1e-14, 1e16)


def measure(got: Tensor, reference: Tensor, control: Tensor) -> ErrorMetrics:
    """The error metrics of `got`. Where there is no control, pass the reference itself."""
    dtype, elements = str(control.dtype).removeprefix("torch."), reference.numel()
    if got.shape != reference.shape:
        return ErrorMetrics("broken", elements, dtype)
    if elements == 0:
        return ErrorMetrics(elements=1, dtype=dtype)
    rows = as_rows(reference.to(torch.promote_types(reference.dtype, torch.float32)))
    step = max(1, elements_at_once(rows.device) // 16 // rows.shape[1])
    unit, pieces = 1.0, _pieces(rows, step)
    of_rows, of_columns, energy = _energies(pieces, unit)
    if not _SAFE_ENERGY[0] * elements < energy < _SAFE_ENERGY[1]:
        top, control_top = largest(reference), largest(control)
        if not math.isfinite(top) or not math.isfinite(control_top):
            return ErrorMetrics("unjudged", elements, dtype)
        unit = max(top or control_top or largest(got.nan_to_num(1, 1, 1)), 1e-36)
        of_rows, of_columns, energy = _energies(pieces, unit)
    norm, energy = unit * math.sqrt(energy), energy or 1.0
    # An element that is small because large terms cancelled has their error, and they show in its neighbours. So its
    # error is taken relative to its own size plus the largest RMS of its row, its column and the tensor.
    rms, is_matrix = math.sqrt(energy / elements), min(rows.shape) > 1
    row_sizes = _pieces(of_rows.mul_(1 / rows.shape[1]).sqrt_().clamp_(min=rms), step)
    column_sizes = of_columns.mul_(1 / rows.shape[0]).sqrt_()

    sides = [got] if control is reference else [got, control]
    found, by_column = [], torch.zeros_like(column_sizes)
    for right, row_size, *parts in zip(pieces, row_sizes, *(_pieces(as_rows(t), step) for t in sides), strict=False):
        along = _scaled(right, unit)
        sizes = along.abs().add_(torch.maximum(row_size, column_sizes) if is_matrix else rms)
        for index, part in enumerate(parts):
            miss = _scaled(part.to(right.dtype, copy=True).sub_(right), unit)
            found += [_dot(miss, miss), _dot(miss, along)]
            if index:
                # Rounding errors go together within a row (a shared scale) and a column (a repeated token).
                products = miss * along
                by_row = products.sum(1)
                by_column += products.sum(0)
                found += [_dot(products, products), _dot(by_row, by_row)]
            found.append(miss.abs_().div_(sizes).amax())
    *by_piece, of_column_sums = torch.stack([*found, _dot(by_column, by_column)]).tolist()
    count = len(by_piece) // len(pieces)
    table = [by_piece[index::count] if index < count else [0.0] for index in range(8)]
    squares, slope, _, control_squares, control_slope, of_elements, of_row_sums, _ = map(sum, table)
    if not math.isfinite(control_squares):
        return ErrorMetrics("unjudged", elements, dtype)
    if not math.isfinite(squares):
        return ErrorMetrics("broken", elements, dtype)
    return ErrorMetrics(
        elements=elements,
        dtype=dtype,
        error=math.sqrt(squares / energy),
        control_error=math.sqrt(control_squares / energy),
        peak=max(table[2]),
        control_peak=max(table[7]),
        slope=slope / energy,
        control_slope=control_slope / energy,
        slope_noise=math.sqrt(max(of_elements, of_row_sums, of_column_sums) if is_matrix else of_elements) / energy,
        norm=norm,
    )


def measure_gradients(triples: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> list[ErrorMetrics]:
    """`measure` of gradients that were computed together in `dtype`, with noise against noise left unscored.

    A gradient that cancels to nothing, as a lone query's does, is rounding noise on every side, and the ratio of
    two noises means nothing. It still has to be negligible beside the largest of the others.
    """
    contract, measured = load_contract(), [measure(*triple) for triple in triples]
    scale = max((figures.norm / math.sqrt(figures.elements) for figures in measured), default=0.0)
    negligible = contract.noise_roundings * max(torch.finfo(dtype).eps, contract.floors["float32"]) * scale
    for index, (figures, (got, reference, _)) in enumerate(zip(measured, triples, strict=True)):
        is_noise = figures.error and not (figures.norm and contract.can_detect(figures))
        if is_noise and (got.to(reference.dtype) - reference).abs().mean() < negligible:
            control_error = max(figures.control_error, contract.uninformative_error)
            measured[index] = replace(figures, error=0.0, peak=0.0, slope=0.0, control_error=control_error)
    return measured


def aligned(*sides: Results) -> Iterator[tuple[Direction, str, list[Tensor]]]:
    """Each output and gradient of a call: its direction, its name in messages, and its tensor on each side."""
    for name in sides[0].outputs:
        yield "forward", name, [side.outputs[name] for side in sides]
    for name in sides[0].gradients:
        yield "backward", f"d{name}" if name.isalpha() else f"d[{name}]", [side.gradients[name] for side in sides]


def fingerprint(tensor: Tensor) -> Tensor:
    """A 64-bit sum of a tensor's bits by row, made on its device. Equal tensors have equal ones on any device."""
    by_row = row_checksums(as_rows(tensor.detach()))
    return (by_row * torch.arange(1, 2 * len(by_row), 2, device=by_row.device)).sum()


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def largest(tensor: Tensor) -> float:
    """The largest magnitude; NaN if any element is."""
    low, high = torch.aminmax(tensor.float() if tensor.itemsize == 1 else tensor)
    return float(torch.maximum(-low, high))


def _pieces(rows: Tensor, step: int) -> Sequence[Tensor]:
    return rows.split(step) if rows.shape[0] > step else [rows]


def _scaled(tensor: Tensor, unit: float) -> Tensor:
    return (tensor if unit == 1 else tensor / unit).float()


def _energies(pieces: Sequence[Tensor], unit: float) -> tuple[Tensor, Tensor, float]:
    """The sums of squares of each row, of each column, and of all."""
    sums = [(squares.sum(1, keepdim=True), squares.sum(0)) for squares in (_scaled(p, unit).square() for p in pieces)]
    of_columns = functools.reduce(torch.add, (by_column for _, by_column in sums))
    return torch.cat([by_row for by_row, _ in sums]), of_columns, of_columns.sum().item()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.reshape(-1), b.reshape(-1))

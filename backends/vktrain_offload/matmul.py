"""A product of any two host matrices, as one forward-only matmul that a low-precision chip can take.

    a @ b.T = ((s a) @ (t b).T) / (s t.T),    with a power of two in s and t for each row

The host transposes nothing, and does all its arithmetic on a band of rows while that is in the processor's cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vktrain_offload.chip import TILE, ResidentChip
from vktrain_offload.rounding import top_exponent

# A band's elements for each thread. With its temporaries it fits a core's second-level cache.
_BAND = 1 << 16
# Between these, an FP32 sum of squares has lost nothing that matters to underflow or overflow.
_LEAST_NORM, _GREATEST_NORM = 2.0**-45, 2.0**60
# A scale leaves room in FP32 for the factor with which `_upload` rounds.
_LEAST_SCALE_EXPONENT, _GREATEST_SCALE_EXPONENT = -126, 110
# The binades above 1 that a format needs for its own use. The others may be spent on sharing a scale.
_BINADES_NEEDED = 11


@dataclass(frozen=True)
class Operand:
    """A matrix on the chip, padded, with each row multiplied by its scale."""

    on_chip: Tensor
    scales: Tensor

    def __len__(self) -> int:
        return len(self.scales)


def prepare(chip: ResidentChip, a_MK: Tensor, exact: bool = False) -> Operand:
    """The matrix as an operand. With `exact`, its layout and the number of threads do not affect the scales."""
    norms_M = _row_norms(a_MK, exact)
    scales_M = _scales(chip, norms_M)
    return Operand(_upload(chip, a_MK, scales_M, bool(norms_M.isfinite().all())), scales_M)


def prepare_with_transpose(chip: ResidentChip, a_MK: Tensor, exact: bool = False) -> tuple[Operand, Operand] | None:
    """The matrix and its transpose as operands that share one upload, or None if one scale does not suit them all."""
    if (spare_binades := top_exponent(chip.format) - _BINADES_NEEDED) < 0:
        return None
    norms = torch.cat((_row_norms(a_MK, exact), _row_norms(a_MK.T, exact)))
    largest = norms.max()
    if not largest.isfinite() or ((norms > 0) & (norms < largest * 0.5**spare_binades)).any():
        return None
    scales_M, scales_K = (_scales(chip, largest).expand(size) for size in a_MK.shape)
    on_chip = _upload(chip, a_MK, scales_M, True)
    return Operand(on_chip, scales_M), Operand(on_chip.T, scales_K)


def product(chip: ResidentChip, a_MK: Operand, b_NK: Operand, dtype: torch.dtype) -> Tensor:
    """a @ b.T, unscaled in FP32 and returned in `dtype`."""
    scaled_MN = chip.multiply(a_MK.on_chip, b_NK.on_chip.T)[: len(a_MK), : len(b_NK)]
    result_MN = torch.empty(scaled_MN.shape, dtype=dtype)
    # One after the other, since the product of two scales may be beyond FP32.
    inverse_M1, inverse_N = a_MK.scales.reciprocal()[:, None], b_NK.scales.reciprocal()
    for scaled, inverse, result in _bands(scaled_MN, inverse_M1, result_MN):
        wide = result.copy_(scaled) if dtype == torch.float32 else scaled.to(torch.float32, copy=True)
        result.copy_(wide.mul_(inverse).mul_(inverse_N))
    return result_MN


def _row_norms(a_MK: Tensor, exact: bool) -> Tensor:
    """Each row's norm, as FP64. It is finite if the row is."""
    if exact:
        return torch.linalg.vector_norm(a_MK, dim=1, dtype=torch.float64)
    if _is_transposed(a_MK):
        squares_M = torch.zeros(len(a_MK))
        for (band,) in _bands(a_MK.T):
            squares_M += band.float().square().sum(0)
        norms_M = squares_M.sqrt().double()
    else:
        norms_M = torch.cat([torch.linalg.vector_norm(band.float(), dim=1) for (band,) in _bands(a_MK)]).double()
    if (unsure_M := ~((norms_M > _LEAST_NORM) & (norms_M < _GREATEST_NORM))).any():
        norms_M[unsure_M] = _row_norms(a_MK[unsure_M], exact=True)
    return norms_M


def _scales(chip: ResidentChip, norms: Tensor) -> Tensor:
    """For each norm, the power of two that puts it just below the square root of the chip's range.

    No sum of products exceeds the product of two rows' norms, so none can overflow. With one scale for all rows, the
    small gradients of rare tokens would underflow beside the large ones.
    """
    exponents = min(top_exponent(chip.format), 30) // 2 - norms.frexp().exponent
    return ((exponents.clamp(_LEAST_SCALE_EXPONENT, _GREATEST_SCALE_EXPONENT) + 127) << 23).view(torch.float32)


def _upload(chip: ResidentChip, a_MK: Tensor, scales_M: Tensor, is_finite: bool) -> Tensor:
    """The matrix on the chip: scaled, cast and padded, in the layout that it has on the host."""
    transposed = _is_transposed(a_MK)
    stored, scales = (a_MK.T, scales_M.contiguous()[None]) if transposed else (a_MK, scales_M[:, None])
    rows, columns = stored.shape
    padded = torch.empty(rows + -rows % TILE, columns + -columns % TILE, dtype=chip.dtype)
    padded[rows:], padded[:, columns:] = 0, 0
    inner = padded[:rows, :columns]
    if chip.dtype == torch.float32:
        torch.mul(stored.float(), scales, out=inner)
    else:
        # Veltkamp's splitting: in FP32, (2^n + 1) x - 2^n x is x rounded to nearest without its last n bits. Left to
        # the cast and then the chip, x would be rounded twice, and half of the second roundings would be ties.
        shift = 2.0 ** (23 - chip.format.mantissa_bits)
        ups, downs = ((scales * factor).expand_as(stored) for factor in (shift + 1, -shift))
        for band, up, down, target in _bands(stored, ups, downs, inner):
            wide = band.float()
            target.copy_((wide * up).addcmul_(wide, down))
    on_chip = chip.upload(padded, is_finite)
    return on_chip.T if transposed else on_chip


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) > 1


def _bands(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each matrix. The first one's width decides how many."""
    rows = max(1, _BAND * torch.get_num_threads() // matrices[0].shape[1])
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)

"""What the offload needs of a chip."""

from collections import Counter
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from vktrain.backend import NumberFormat

#: Every size that a chip sees is a multiple of this.
TILE = 64


class Chip(Protocol):
    """A device that multiplies matrices. The shadow's reruns use a deep copy, so they are not among its counts."""

    #: The precision of operands and results, and the range that they and all partial sums must stay within.
    format: NumberFormat
    counts: Counter[str]

    def mm(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        """The product. All three are contiguous FP32 host tensors."""


@runtime_checkable
class ResidentChip(Protocol):
    """A chip that keeps operands in its own memory, and transposes them itself."""

    format: NumberFormat
    #: The dtype that it is sent. Into one narrower than FP32 the host rounds to `format`, so as to round only once.
    dtype: torch.dtype
    #: How much of its memory weights may keep.
    weight_bytes: int

    def upload(self, matrix: Tensor, is_finite: bool) -> Tensor:
        """A fresh contiguous host matrix of `dtype`, on the chip."""

    def multiply(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        """The product, on the host, of uploaded matrices or their transposes. It leaves them unchanged."""


class _HostOperands:
    """A chip that has only `mm`, as a `ResidentChip` that keeps nothing."""

    dtype, weight_bytes = torch.float32, 0

    def __init__(self, chip: Chip) -> None:
        self.format, self._chip = chip.format, chip

    def upload(self, matrix: Tensor, is_finite: bool) -> Tensor:
        return matrix

    def multiply(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        return self._chip.mm(*(operand.clone(memory_format=torch.contiguous_format) for operand in (a_MK, b_KN)))


def as_resident(chip: Chip) -> ResidentChip:
    return chip if isinstance(chip, ResidentChip) else _HostOperands(chip)

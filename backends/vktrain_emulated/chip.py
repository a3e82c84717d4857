"""The arithmetic of a matmul unit: rounded operands, exact products, an accumulator, and a rounded result."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vktrain.backend import FP32, NumberFormat
from vktrain_offload.rounding import Rounding, rounded

#: How many products the unit adds up between two roundings of a low-precision accumulator.
DEPTH = 8


@dataclass
class EmulatedChip:
    numbers: NumberFormat
    accumulator: NumberFormat = FP32
    rounding: Rounding = "nearest"
    counts: Counter[str] = field(default_factory=lambda: Counter(matmuls_emulated=0))
    format: NumberFormat = field(init=False)
    #: The unit rounds its operands itself, by its own rule.
    dtype: torch.dtype = field(default=torch.float32, init=False)
    #: Little, because its memory is the host's.
    weight_bytes: int = field(default=64 << 20, init=False)

    def __post_init__(self) -> None:
        exponent_bits = min(self.numbers.exponent_bits, self.accumulator.exponent_bits)
        self.format = NumberFormat(exponent_bits, self.numbers.mantissa_bits)

    def mm(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        return self.multiply(self.upload(a_MK), self.upload(b_KN))

    def upload(self, matrix: Tensor, is_finite: bool = True) -> Tensor:
        return rounded(matrix, self.numbers, self.rounding)

    def multiply(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        self.counts["matmuls_emulated"] += 1
        # In FP64 the host's own order of summation, which changes with its threads, leaves next to no trace.
        a_MK, b_KN = (operand.to(torch.float64, memory_format=torch.contiguous_format) for operand in (a_MK, b_KN))
        sums_MN = (a_MK @ b_KN).float() if self.accumulator == FP32 else self._accumulate(a_MK, b_KN)
        return rounded(sums_MN, self.numbers, self.rounding).float()

    def _accumulate(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        sums_MN = a_MK.new_zeros(len(a_MK), b_KN.shape[1])
        for a_MD, b_DN in zip(a_MK.split(DEPTH, dim=1), b_KN.split(DEPTH), strict=True):
            sums_MN = rounded(sums_MN.addmm_(a_MD, b_DN), self.accumulator, self.rounding)
        return sums_MN

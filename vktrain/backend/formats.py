"""Number formats, by which a backend says how much rounding its ops may show."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class NumberFormat:
    """A binary floating-point format, laid out as in IEEE 754. `mantissa_bits` leaves out the leading 1."""

    exponent_bits: int
    mantissa_bits: int
    subnormals: bool = True

    def __str__(self) -> str:
        return f"E{self.exponent_bits}M{self.mantissa_bits}" + ("" if self.subnormals else " without subnormals")


@dataclass(frozen=True)
class Accumulator:
    """A matmul's accumulator that is shorter than FP32, and cuts its sums toward zero, as Hopper's does for FP8."""

    mantissa_bits: int
    #: How many terms it sums before it is added to a sum in FP32. None if it takes them all.
    terms: int | None = None

    def __str__(self) -> str:
        return f"{self.terms or 'all'} terms summed with {self.mantissa_bits} mantissa bits"


@dataclass(frozen=True)
class OpFormats:
    """The formats that an op rounds its operands and results to, if less precise than the tensors' dtype."""

    operands: NumberFormat
    result: NumberFormat
    #: Only for `scaled_matmul`.
    accumulator: Accumulator | None = None


FP32 = NumberFormat(8, 23)
BF16 = NumberFormat(8, 7)
FP16 = NumberFormat(5, 10)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

"""The plugin interface. docs/add-a-backend.md shows how to write a backend."""

from vktrain.backend.base import Backend, ChipSpec, Memory
from vktrain.backend.formats import BF16, DTYPES, FP16, FP32, Accumulator, NumberFormat, OpFormats
from vktrain.backend.grouped import fits_grouped_mm, grouped_linear_by
from vktrain.backend.invariant import InvariantOps
from vktrain.backend.ops import Ops
from vktrain.backend.quantization import integer_matmul
from vktrain.errors import VktrainError

__all__ = [
    "BF16",
    "DTYPES",
    "FP16",
    "FP32",
    "Accumulator",
    "Backend",
    "ChipSpec",
    "InvariantOps",
    "Memory",
    "NumberFormat",
    "OpFormats",
    "Ops",
    "VktrainError",
    "fits_grouped_mm",
    "grouped_linear_by",
    "integer_matmul",
]

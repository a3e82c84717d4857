"""The 16-bit and FP8 matmuls of NVIDIA's tensor cores, which cut their running sums toward zero.

One instruction adds a few exact products to the accumulator. With e the largest exponent among these terms, each is
cut to a multiple of 2^(e - fraction_bits), they are added exactly, and the sum is cut to FP32. The parameters are those
of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", ACM TACO. No sum is split, which is the worst case.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from vktrain.backend import DTYPES
from vktrain_cpu import CpuOps
from vktrain_offload.ops import OffloadedLinear

# Few enough products at once to stay in the processor's cache.
_PRODUCTS_AT_ONCE = 1 << 17
# The bits of an FP64 number's exponent.
_EXPONENT_BITS = 0x7FF << 52
#: cuBLAS adds the sum of this many FP8 products to one in FP32, unless it is asked for fast accumulation.
PROMOTED_AFTER = 128


@dataclass(frozen=True)
class TensorCore:
    """One generation's matmul instruction."""

    #: The products that it adds at once.
    depth: int
    #: The bits that it keeps below the largest term's leading one.
    fraction_bits: int
    #: The mantissa bits of its sum.
    sum_bits: int = 23

    def matmul(self, a_MK: Tensor, b_KN: Tensor, c_MN: Tensor | float = 0.0) -> Tensor:
        """a @ b + c in FP32, for 16-bit or FP8 matrices `a` and `b`."""
        rows = max(1, _PRODUCTS_AT_ONCE // (self.depth * b_KN.shape[1]))
        b_parts = [part.contiguous().split(self.depth) for part in _with_powers(b_KN)]
        results = []
        sums_MN = torch.zeros(len(a_MK), b_KN.shape[1], dtype=torch.float64) + c_MN
        for a_RK, sums_RN in zip(a_MK.split(rows), sums_MN.split(rows), strict=True):
            a_parts = [part.contiguous()[:, :, None].split(self.depth, 1) for part in _with_powers(a_RK)]
            for a_RD1, a_power_RD1, b_DN, b_power_DN in zip(*a_parts, *b_parts, strict=True):
                # A product's exponent is the sum of its operands', even if its mantissa reaches 2.
                top_RN = torch.maximum((a_power_RD1 * b_power_DN).amax(1), _power(sums_RN))
                unit_RN = top_RN.clamp_(min=2.0**-300).mul_(2.0**-self.fraction_bits)
                units_RN = (a_RD1 * b_DN).div_(unit_RN[:, None]).trunc_().sum(1).add_((sums_RN / unit_RN).trunc_())
                sums_RN = (units_RN.mul_(unit_RN).view(torch.int64) & (-1 << 52 - self.sum_bits)).view(torch.float64)
            results.append(sums_RN.float())
        return torch.cat(results)


TENSOR_CORES = {"a100": TensorCore(8, 24), "h100": TensorCore(16, 25), "b200": TensorCore(16, 25)}
FP8_CORES = {"h100": TensorCore(32, 13, 13), "b200": TensorCore(32, 25)}


class TensorCoreOps(OffloadedLinear, CpuOps):
    """The CPU's ops, with a linear's three matmuls on a tensor core. FP32 does not use one."""

    def __init__(self, core: TensorCore, counts: Counter[str], fp8_core: TensorCore | None = None) -> None:
        self._core, self._counts, self._fp8_core = core, counts, fp8_core

    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        # Integer sums are exact, and those with MX scales are not modelled.
        if self._fp8_core is None or a.dtype == torch.int8 or a_scales.shape[1] > 1:
            return super().scaled_matmul(a, a_scales, b, b_scales, dtype)
        self._counts["matmuls_emulated"] += 1
        parts = zip(a.split(PROMOTED_AFTER, 1), b.split(PROMOTED_AFTER, 1), strict=True)
        total = sum(self._fp8_core.matmul(a_part, b_part.T) for a_part, b_part in parts)
        return (total * a_scales * b_scales.T).to(DTYPES[dtype])

    def token_matmul(self, a_TK: Tensor, b_NK: Tensor) -> Tensor:
        if a_TK.itemsize > 2 or not a_TK.numel():
            return a_TK @ b_NK.T
        self._counts["matmuls_emulated"] += 1
        return self._core.matmul(a_TK, b_NK.T)

    def weight_gradient(self, dy_TN: Tensor, x_TK: Tensor) -> Tensor:
        return self.token_matmul(dy_TN.T, x_TK.T)


def _with_powers(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values in FP64, and 2 to the exponent that their format stores. Zeros have none."""
    values = matrix.double()
    return values, _power(values).clamp_(min=torch.finfo(matrix.dtype).smallest_normal).mul_(values != 0)


def _power(values: Tensor) -> Tensor:
    return (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)

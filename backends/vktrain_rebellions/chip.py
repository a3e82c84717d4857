"""One matmul on an ATOM, and whether it really ran there: torch-rbln falls back to the CPU without a word."""

import logging
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from vktrain.backend import NumberFormat
from vktrain_offload.rounding import rounded

log = logging.getLogger("vktrain.rebellions")


def rbln() -> Any:
    return torch.rbln  # type: ignore[attr-defined]


@dataclass
class Atom:
    index: int = 0
    #: Tensors are FP16, which sets the range. The chip computes on them with 9 mantissa bits.
    format: NumberFormat = field(default_factory=lambda: NumberFormat(5, 9))
    counts: Counter[str] = field(default_factory=lambda: Counter(matmuls_on_chip=0, matmuls_on_host=0))
    #: Why matmuls have run on the host.
    causes: set[str] = field(default_factory=set)
    dtype: torch.dtype = torch.float16
    #: Half of an ATOM's 16 GB.
    weight_bytes: int = 8_000_000_000

    def mm(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        operands = [rounded(operand, self.format).half() for operand in (a_MK, b_KN)]
        return self.multiply(*(self.upload(each, bool(each.isfinite().all())) for each in operands)).float()

    def upload(self, matrix: Tensor, is_finite: bool) -> Tensor:
        # The chip cannot take NaN or infinity, and under TORCH_RBLN_DEPLOY=ON the library does not look for them.
        return matrix.to(f"rbln:{self.index}") if is_finite else matrix

    def multiply(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        if a_MK.is_cpu or b_KN.is_cpu:
            self._count("an operand is NaN or infinite")
            return a_MK.cpu().float() @ b_KN.cpu().float()
        with rbln().explain() as region:
            # torch-rbln compiles a transpose into the matmul's program.
            result_MN = torch.mm(a_MK, b_KN)
        # Fallbacks that torch-rbln decides in Python update none of its counters.
        self._count(_quiet_fallback() or ("torch-rbln says so" if region.verdict()["cpu_fallbacks"] else None))
        return result_MN.cpu()

    def _count(self, cause: str | None) -> None:
        """Counts a matmul, which ran on the host if there is a cause."""
        self.counts["matmuls_on_host" if cause else "matmuls_on_chip"] += 1
        if cause and cause not in self.causes:
            self.causes.add(cause)
            log.warning("a matmul ran on the host and not on the chip: %s. The summary counts them.", cause)


def _quiet_fallback() -> str | None:
    """Why torch-rbln ran the matmul on the host, if so. Whole, aligned operands of one dtype rule out other causes."""
    if sys.gettrace() is not None:
        return "a tracer, such as coverage or a debugger, is active"
    if is_in_torch_dispatch_mode():
        return "a TorchDispatchMode is active"
    return None

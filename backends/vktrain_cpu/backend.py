"""Training on the host's processor."""

import functools
import logging
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from vktrain.backend import Backend, Memory, Ops
from vktrain_cpu import host
from vktrain_cpu.allocator import tune_allocator
from vktrain_cpu.ops import CpuOps, multiplies_integers

log = logging.getLogger("vktrain.cpu")


class CpuBackend(Backend):
    name = "cpu"
    tested_on: str | None = "AMD EPYC (x86-64, AVX2)"
    deterministic_by_default = True
    fused_optimizer = True
    # About five minutes on two cores, where compiling takes half a minute.
    compile_pays_from_flops = 3e13

    def start(self, local_rank: int, deterministic: bool) -> None:
        super().start(local_rank, deterministic)
        tune_allocator(self.spares_memory)

    def ops(self) -> Ops:
        return CpuOps()

    def precisions(self) -> tuple[str, ...]:
        native = torch.bfloat16 in host.native_dtypes()
        return ("bf16", "fp32", "fp16") if native else ("fp32", "bf16", "fp16")

    def quantized_kernel(self, recipe: str) -> str | None:
        # torch's FP8 matmul for CPUs is an emulation too, and a slower one.
        if recipe != "int8" or not multiplies_integers(self.ops()):
            return None
        _warn_of_wrong_sums()
        return "torch._int_mm with VNNI"

    def why_no_compiler(self) -> str | None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:
            return f"the C++ compiler {compiler} is not installed"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's development headers are not installed"
        return None

    def memory(self) -> Memory:
        return host.memory()

    def provenance(self) -> dict[str, Any]:
        return {
            "chip": host.processor(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
        }


@functools.cache
def _warn_of_wrong_sums() -> None:
    """Tells a user who has no shadow on of a known fault: held to AVX2, oneDNN adds pairs of products in 16 bits."""
    largest = torch.full((32, 64), 127, dtype=torch.int8)
    if (torch._int_mm(largest, largest.T) != 64 * 127**2).any():
        log.warning("torch._int_mm gives WRONG SUMS here. Unset ONEDNN_MAX_CPU_ISA, or choose another precision.")

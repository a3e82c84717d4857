"""The CPU backend."""

from vktrain_cpu.backend import CpuBackend
from vktrain_cpu.ops import CpuOps

__all__ = ["CpuBackend", "CpuOps"]

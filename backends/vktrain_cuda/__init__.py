"""The backend for NVIDIA GPUs. It has not yet run on one."""

from vktrain_cuda.backend import CudaBackend
from vktrain_cuda.ops import CudaOps

__all__ = ["CudaBackend", "CudaOps"]

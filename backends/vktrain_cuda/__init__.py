"""The backend for NVIDIA GPUs. It has not yet run on one."""

from vktrain_cuda.backend import CudaBackend, CudaOps

__all__ = ["CudaBackend", "CudaOps"]

"""A stand-in for torch_npu 2.13, with the signatures, defaults and limits that Huawei documents.

It shows that the backend calls the library as documented. It says nothing about the chip's arithmetic.
"""

import os

import pretend_device
import torch

from torch_npu import hccl, npu
from torch_npu.fused import npu_fusion_attention, npu_grouped_matmul, npu_rms_norm, npu_rotary_mul, npu_swiglu
from torch_npu.native import KERNELS, pin_memory

__version__ = "2.13.0"
__all__ = ["npu", "npu_fusion_attention", "npu_grouped_matmul", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]

#: The real library reads this too early for a later change to count.
fallback_is_an_error = os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1"
task_queue = os.environ.get("TASK_QUEUE_ENABLE", "1")

pretend_device.install("npu", npu, KERNELS, narrows_float64=True)
torch.Tensor.pin_memory = pin_memory
hccl.register()

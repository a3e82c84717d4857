"""Training on NVIDIA GPUs, one per rank."""

import importlib.util
import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from vktrain.backend import FP32, Accumulator, Backend, ChipSpec, Memory, OpFormats, Ops, VktrainError
from vktrain_cuda.ops import FLEX_MIN_LENGTH, AttentionKernel, CudaOps, kernel_that_runs, logits_per_chunk

# NVIDIA's dense 16-bit peaks in TFLOP/s. The first name that the device's contains wins; None marks
# variants with no figure from NVIDIA.
_PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H200 NVL": None,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A1000": None,
    "A100": 312,
}
# The compute capability from which tensor cores have each recipe's format.
_RECIPES_FROM = {"int8": (8, 0), "fp8": (8, 9), "fp8_rowwise": (8, 9), "mxfp8": (10, 0)}
_BLACKWELL = (10, 0)
_NEEDS = {
    "cudnn": "It needs 16 bits, a head size that this cuDNN has, and deterministic=false.",
    "flash": "It needs 16 bits, heads of at most 256, and no masks.",
    "efficient": "It needs a head size that is a multiple of 8.",
    "flex": f"It needs 16 bits, {FLEX_MIN_LENGTH} tokens or more, heads of 16 to 256, and a compiler.",
    "math": "",
}


@dataclass(frozen=True)
class CudaOptions:
    #: The kernel of training's attention. `auto` is torch's choice, or FlexAttention for documents.
    attention: AttentionKernel = "auto"


class CudaBackend(Backend):
    name = "cuda"
    options: Any = CudaOptions()
    process_group = "nccl"
    priority = 10
    fused_optimizer = True
    # Memory and peaks are NVIDIA's. The other rates are assumed, at three quarters of NVIDIA's.
    chips: ClassVar = {
        "b200": ChipSpec(178 << 30, 2250e12, fp32_flops=56e12, bandwidth=6e12),
        "h100": ChipSpec(79 << 30, 989e12, fp32_flops=50e12, bandwidth=2.5e12, lacks=("mxfp8",)),
    }

    def why_unusable(self) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        if not torch.cuda.is_available():
            return "torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES."
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > gpus:
            return f"{ranks} ranks on this node need a GPU each, and there are {gpus}."
        (major, minor), built_for = _capability(), torch.cuda.get_arch_list()
        if built_for and not any(_runs_on(target, major, minor) for target in built_for):
            return (
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}, which is "
                f"sm_{major}{minor}. It was built for {', '.join(built_for)}. Install a build for this GPU"
                + (": Blackwell needs CUDA 12.8 or later." if (major, minor) >= _BLACKWELL else ".")
            )
        return None

    def start(self, local_rank: int, deterministic: bool) -> None:
        if deterministic:
            # Older versions of torch refuse deterministic matmuls without it.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().start(local_rank, deterministic)
        self.device = torch.device("cuda", local_rank)
        torch.cuda.set_device(self.device)
        # FP32 means FP32, and 16-bit matmuls sum in FP32: the shadow's control assumes both.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def ops(self) -> Ops:
        ops = CudaOps()
        # A subclass may have other options.
        ops._kernel, ops._can_compile = getattr(self.options, "attention", "auto"), not self.why_no_compiler()
        if memory_bytes := _memory_bytes():
            ops._is_blackwell, ops.logits_per_chunk = _capability() >= _BLACKWELL, logits_per_chunk(memory_bytes)
        return ops

    def attention_kernel(self, q: Tensor, k: Tensor, segments: Tensor | None) -> str | None:
        ops, wanted = self.ops(), getattr(self.options, "attention", "auto")
        if not isinstance(ops, CudaOps) or type(ops).attention is not CudaOps.attention:
            return None
        kernel = kernel_that_runs(ops, q, k, segments)
        if wanted not in ("auto", kernel):
            call = f"{q.shape[2]} tokens in {str(q.dtype).removeprefix('torch.')}, with heads of {q.shape[3]}"
            call += " and document masks" * (segments is not None)
            raise VktrainError(
                f"attention={wanted} cannot compute {call} on this GPU. {_NEEDS[wanted]}\n"
                f"Choose another, such as backend=cuda:attention={kernel}."
            )
        return kernel

    def precisions(self) -> tuple[str, ...]:
        # Asking for the capability, unlike is_bf16_supported, leaves out emulated BF16.
        has_bf16 = _capability() >= (8, 0)
        return ("bf16", "fp16", "fp32") if has_bf16 else ("fp16", "fp32")

    def quantized_kernel(self, recipe: str) -> str | None:
        if _capability() < _RECIPES_FROM[recipe]:
            others = [name for name, since in _RECIPES_FROM.items() if _capability() >= since]
            needed, own = (f"{major}.{minor}" for major, minor in (_RECIPES_FROM[recipe], _capability()))
            raise VktrainError(
                f"this GPU has no {recipe}, which needs compute capability {needed}, not {own}. "
                f"Choose from: {', '.join([*self.precisions(), *others])}."
            )
        return "torch._int_mm" if recipe == "int8" else "torch._scaled_mm"

    def formats(self, op: str, dtype: torch.dtype) -> OpFormats | None:
        # Ada and Hopper sum FP8 products in 13 bits, and cuBLAS moves that sum to FP32 after 128 terms.
        is_fp8 = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        if op == "scaled_matmul" and is_fp8 and (8, 9) <= _capability() < _BLACKWELL:
            return OpFormats(FP32, FP32, Accumulator(13, 128))
        return None

    def why_no_compiler(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "triton is not installed"
        if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
            return "triton needs a C compiler, and none is installed"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "triton needs Python.h, and Python's development headers are not installed"
        return None

    def stage(self, tensor: Tensor) -> Tensor:
        # A new thread starts on GPU 0, and pinning there would open a context on it for every rank.
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        pinned = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return pinned

        return wait

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def memory(self) -> Memory:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + cached
        return Memory(torch.cuda.max_memory_allocated(self.device), free)

    def peak_flops(self, precision: str) -> float | None:
        chip = torch.cuda.get_device_name(self.device)
        tflops = next((peak for name, peak in _PEAK_TFLOPS.items() if name in chip), None)
        return tflops * 1e12 if tflops and precision != "fp32" else None

    def provenance(self) -> dict[str, Any]:
        driver = Path("/proc/driver/nvidia/version")
        return {
            "chip": torch.cuda.get_device_name(self.device),
            "driver": driver.read_text().splitlines()[0] if driver.exists() else "unknown",
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


def _memory_bytes() -> int | None:
    """The GPU's memory, or None on a machine that only plans for one."""
    return torch.cuda.get_device_properties(None).total_memory if torch.cuda.is_available() else None


def _runs_on(target: str, major: int, minor: int) -> bool:
    """Whether code for a target such as sm_90a or compute_120 runs on a GPU of this compute capability."""
    if not (parts := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", target)):
        return True
    kind, built, suffix = parts[1], (int(parts[2]), int(parts[3])), parts[4]
    if suffix == "a":
        return built == (major, minor)
    # Machine code runs within its generation. The driver compiles PTX for any later one.
    return built <= (major, minor) and (built[0] == major or (kind == "compute" and not suffix))

"""Training on Ascend NPUs, one per rank."""

import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from vktrain.backend import Backend, ChipSpec, Memory, Ops, VktrainError
from vktrain_ascend.ops import AscendOps

log = logging.getLogger("vktrain.ascend")

_NO_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"
# Huawei publishes no peak. Third parties give 313 to 354 by variant, and the highest cannot flatter the MFU.
_910B_TFLOPS = 354
_FP8_RECIPES = ("fp8", "fp8_rowwise", "mxfp8")


class AscendBackend(Backend):
    name = "ascend"
    process_group = "hccl"
    priority = 10
    # torch_npu's fused AdamW ignores `grad_scale` and `found_inf`, so it would neither clip nor skip.
    fused_optimizer = False
    # The variants with 64 GB, of which the runtime keeps some. The other rates are assumed.
    chips: ClassVar = {
        "910b": ChipSpec(
            60 << 30, _910B_TFLOPS * 1e12, fp32_flops=55e12, bandwidth=1.2e12, compiles=False, lacks=_FP8_RECIPES
        )
    }

    def why_unusable(self) -> str | None:
        if not (sys.modules.get("torch_npu") or importlib.util.find_spec("torch_npu")):
            return (
                "torch_npu is not installed. Install CANN and the CPU build of torch, then: "
                f"pip install 'vktrain[ascend]' 'torch-npu=={torch.__version__.partition('+')[0]}.*'"
            )
        try:
            _load_torch_npu()
        except (ImportError, OSError, RuntimeError) as error:
            return (
                f"torch_npu does not load ({error}). It needs CANN, with its set_env.sh sourced, and the CPU build "
                "of the torch that has its own version number."
            )
        if not _npu().is_available():
            return "torch_npu sees no NPU. Check the driver and ASCEND_RT_VISIBLE_DEVICES."
        ranks, npus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _npu().device_count()
        if ranks > npus:
            return f"{ranks} ranks on this node need an NPU each, and there are {npus}."
        return None

    def start(self, local_rank: int, deterministic: bool) -> None:
        if deterministic:
            # HCCL reads this when the process group is made.
            os.environ["HCCL_DETERMINISTIC"] = "true"
        self.device = torch.device("npu", local_rank)
        _npu().set_device(self.device)
        super().start(local_rank, deterministic)
        # FP32 means FP32: the shadow's control assumes it.
        _npu().matmul.allow_hf32 = _npu().conv.allow_hf32 = False
        if (reason := _load_torch_npu()) and local_rank == 0:
            log.warning("an op with no NPU kernel may run on the CPU, because %s.", reason)

    def ops(self) -> Ops:
        return AscendOps()

    def precisions(self) -> tuple[str, ...]:
        # The question opens the current device, which must not be NPU 0 on every rank.
        _npu().set_device(_local_rank())
        return ("bf16", "fp16", "fp32") if _npu().is_bf16_supported() else ("fp16", "fp32")

    def quantized_kernel(self, recipe: str) -> str | None:
        # FP8 came with the 950.
        if recipe in _FP8_RECIPES and "950" not in (chip := _npu().get_device_name(_local_rank())):
            raise VktrainError(f"the {chip} has no FP8. Choose from: {', '.join(self.precisions())}.")
        return None

    def why_no_compiler(self) -> str | None:
        return "torch_npu's fused attention does not run in graph mode"

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        with super().full_precision(), ExitStack() as restore:
            for library in (_npu().matmul, _npu().conv):
                restore.callback(setattr, library, "allow_hf32", library.allow_hf32)
                library.allow_hf32 = False
            yield

    def stage(self, tensor: Tensor) -> Tensor:
        # A copy from memory that is not pinned waits for the whole stream. A new thread would pin on NPU 0.
        with _npu().device(self.device):
            return tensor.pin_memory()

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        pinned = torch.empty_like(tensor, device="cpu").pin_memory().copy_(tensor, non_blocking=True)
        copied = _npu().Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return pinned

        return wait

    def synchronize(self) -> None:
        _npu().synchronize()

    def memory(self) -> Memory:
        npu = _npu()
        return Memory(
            npu.max_memory_allocated(), npu.mem_get_info()[0] + npu.memory_reserved() - npu.memory_allocated()
        )

    def peak_flops(self, precision: str) -> float | None:
        is_910b = "910B" in _npu().get_device_name(_local_rank())
        return _910B_TFLOPS * 1e12 if is_910b and precision != "fp32" else None

    def provenance(self) -> dict[str, Any]:
        import torch_npu

        reason = _load_torch_npu()
        return {
            "chip": _npu().get_device_name(_local_rank()),
            "cann": torch_npu.npu.utils.get_cann_version("CANN") or "unknown",
            "torch_npu": torch_npu.__version__,
            "cpu_fallback": f"possible, because {reason}" if reason else "an error",
            "env.HCCL_DETERMINISTIC": os.environ.get("HCCL_DETERMINISTIC", "false"),
            "env.TASK_QUEUE_ENABLE": os.environ.get("TASK_QUEUE_ENABLE", "1"),
        }


def _npu() -> Any:
    return torch.npu  # type: ignore[attr-defined]


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


@functools.cache
def _load_torch_npu() -> str | None:
    """Imports torch_npu so that a missing kernel is an error. Returns why that could not be arranged, or None."""
    too_late = "torch_npu" in sys.modules and _NO_FALLBACK not in os.environ
    setting = os.environ.setdefault(_NO_FALLBACK, "1")
    # Huawei's recommendation. It moves more of each launch's work to the thread that feeds the stream.
    os.environ.setdefault("TASK_QUEUE_ENABLE", "2")
    import torch_npu

    if TorchVersion(torch_npu.__version__) < "2.13":
        return f"torch_npu {torch_npu.__version__} is older than 2.13, the first known to be able to forbid it"
    if too_late:
        return f"torch_npu was loaded before {_NO_FALLBACK}=1 was set. Export that before Python starts"
    return None if setting == "1" else f"{_NO_FALLBACK} is {setting!r}"

"""`Backend`: what vktrain needs to know about a kind of hardware."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vktrain.backend.formats import OpFormats
from vktrain.backend.invariant import InvariantOps
from vktrain.backend.ops import Ops

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Memory:
    """Bytes on this rank's device: the most that this process has held, and what it could still get."""

    peak_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class ChipSpec:
    """A chip's figures, from which `train --dry-run --chip` plans on a machine that has none."""

    memory_bytes: int
    #: The dense peak in BF16, and what a large FP32 matmul reaches without TF32, in FLOP/s.
    peak_flops: float
    fp32_flops: float
    #: What an elementwise kernel reaches, in bytes a second.
    bandwidth: float
    compiles: bool = True
    #: The recipes whose format it does not have.
    lacks: tuple[str, ...] = ()


@dataclass(frozen=True)
class _NoOptions:
    pass


class Backend:
    """One kind of hardware. Register a subclass under the entry point group `vktrain.backends`."""

    #: With its options, as in `emulated:format=bf16`. Runs and capsules store it, and it loads the same backend.
    name: str
    #: A frozen dataclass of defaults. `backend=NAME:key=value` replaces it, before any method is called.
    options: Any = _NoOptions()
    device: torch.device = torch.device("cpu")
    process_group: str = "gloo"
    #: `backend=auto` takes the usable backend with the highest priority, and never one with None.
    priority: int | None = 0
    #: The real hardware that this class has run on. Subclasses do not inherit the claim.
    tested_on: str | None = None
    deterministic_by_default: bool = False
    #: Set before `start` if the run shards or recomputes, and so values memory above speed.
    spares_memory: bool = False
    #: Whether torch's fused AdamW runs on the device and honours `grad_scale` and `found_inf`.
    fused_optimizer: bool = False
    #: The FLOPs of a run from which `compile=auto` compiles.
    compile_pays_from_flops: float = 1e16
    #: The chips that a run can be planned for, by the name that `--chip` takes.
    chips: ClassVar[dict[str, ChipSpec]] = {}

    def why_unusable(self) -> str | None:
        """What is missing on this machine and how to get it, or None."""
        return None

    def start(self, local_rank: int, deterministic: bool) -> None:
        """Prepare this process, before any tensor is made. A backend with devices sets `self.device`."""
        torch.use_deterministic_algorithms(deterministic)
        # Filling every new tensor only helps programs that read memory before they write it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def ops(self) -> Ops:
        return Ops()

    def invariant_ops(self) -> Ops:
        """The ops for `exact=true`, with which a token's result has the same bits in any batch."""
        return InvariantOps()

    def precisions(self) -> tuple[str, ...]:
        """The precisions that work here, fastest first. `precision=auto` takes the first."""
        return ("bf16", "fp16", "fp32")

    def quantized_kernel(self, recipe: str) -> str | None:
        """The kernel that multiplies in a recipe such as "fp8", or None if that is emulated, which the run then says.

        A backend whose chip lacks the format raises a `VktrainError`.
        """
        return None

    def attention_kernel(self, q: Tensor, k: Tensor, segments: Tensor | None) -> str | None:
        """The kernel that computes `attention` on operands like these, for the provenance, if there is a choice.

        A backend that was asked for a kernel which cannot do so raises a `VktrainError`.
        """
        return None

    def formats(self, op: str, dtype: torch.dtype) -> OpFormats | None:
        """The formats of `op` on tensors of `dtype`, or None if it rounds only to that dtype."""
        return None

    def why_no_compiler(self) -> str | None:
        """Why blocks cannot be compiled on this machine, or None."""
        return f"the {self.name} backend has no compiler"

    def compile(self, block: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The function as one graph. If a plugin's kernel breaks the graph, it warns, and compiles the pieces."""
        # Dynamo would cut each layer at DDP's buckets, though those fill between the layers anyway.
        torch._dynamo.config.optimize_ddp = False
        compiled, errors = torch.compile(block, dynamic=False, fullgraph=True), torch._dynamo.exc

        def run(*arguments: Any) -> Tensor:
            nonlocal compiled
            try:
                return compiled(*arguments)
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
                cause = str(error).strip().partition("\n")[0]
            compiled = torch.compile(block, dynamic=False)
            result = compiled(*arguments)
            log.warning(f"a block is not compiled as one graph, and will be slower: {cause}")
            return result

        return run

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """A context in which FP32 matmuls are really FP32. The shadow's reference runs in it."""
        with fp32_matmuls():
            yield

    def stage(self, tensor: Tensor) -> Tensor:
        """Ready a host tensor for a copy to the device that does not block. Runs in the prefetch thread."""
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start a copy to the host. The function returned waits for it, and should wait for nothing else."""
        return tensor.cpu

    def synchronize(self) -> None:
        """Wait until the device has finished all that was asked of it."""

    def memory(self) -> Memory | None:
        return None

    def peak_flops(self, precision: str) -> float | None:
        """The device's dense peak in FLOP/s, where its maker publishes one."""
        return None

    def provenance(self) -> dict[str, Any]:
        """Chip, driver and library versions, for run.json."""
        return {}

    def counters(self) -> dict[str, int]:
        """This rank's event counts since `start`. The summary of a run adds up its ranks' counts."""
        return {}


@contextmanager
def fp32_matmuls() -> Iterator[None]:
    """A context in which torch's own settings keep FP32 matmuls from rounding their operands."""
    with ExitStack() as restore:
        try:
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        except RuntimeError:
            # Once torch's newer settings have been used, the older one can be written but not read.
            for library in (torch.backends.cuda, torch.backends.mkldnn):
                restore.callback(setattr, library.matmul, "fp32_precision", library.matmul.fp32_precision)
        torch.set_float32_matmul_precision("highest")
        yield

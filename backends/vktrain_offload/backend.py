"""Offloads a linear's three matmuls to the chip. Weights, optimizer, autograd and other ops stay on the host."""

import torch

from vktrain.backend import NumberFormat, OpFormats, Ops, VktrainError
from vktrain_cpu import CpuBackend
from vktrain_offload.chip import Chip
from vktrain_offload.ops import InvariantOffloadOps, OffloadOps


class OffloadBackend(CpuBackend):
    """The base of backends that offload matmuls. A subclass provides `chip`."""

    chip: Chip

    def ops(self) -> Ops:
        return OffloadOps(self.chip)

    def invariant_ops(self) -> Ops:
        return InvariantOffloadOps(self.chip)

    def precisions(self) -> tuple[str, ...]:
        """The precisions of the ops on the host. The chip multiplies in its own format, whatever these are."""
        return ("fp32", "bf16", "fp16")

    def quantized_kernel(self, recipe: str) -> str | None:
        raise VktrainError(
            f"the chip of backend={self.name} multiplies in {self.chip.format}, and has no {recipe}. "
            f"Choose from: {', '.join(self.precisions())}."
        )

    def formats(self, op: str, dtype: torch.dtype) -> OpFormats | None:
        # Scaling gives the chip FP32's range, and the control, which does not scale, must have it too. With
        # the chip's range it would lose small gradients, and then excuse a chip that lost them.
        scaled = NumberFormat(8, self.chip.format.mantissa_bits)
        return OpFormats(scaled, scaled) if op == "linear" else None

    def why_no_compiler(self) -> str | None:
        return "offloaded matmuls cannot be compiled"

    def counters(self) -> dict[str, int]:
        return dict(self.chip.counts)

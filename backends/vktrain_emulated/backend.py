"""A backend that shows how a recipe would train on a given chip, through the code that offloads to a real one."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from vktrain.backend import BF16, FP16, FP32, Accumulator, InvariantOps, NumberFormat, OpFormats, Ops, VktrainError
from vktrain_emulated.chip import EmulatedChip
from vktrain_emulated.tensor_core import FP8_CORES, PROMOTED_AFTER, TENSOR_CORES, TensorCoreOps
from vktrain_offload import OffloadBackend
from vktrain_offload.rounding import Rounding

PRESETS = {"dlfloat16": NumberFormat(6, 9, subnormals=False), "fp16": FP16, "bf16": BF16, "fp32": FP32}
_RECIPES = {"a100": ("int8",), "h100": ("int8", "fp8", "fp8_rowwise"), "b200": ("int8", "fp8", "fp8_rowwise", "mxfp8")}
_ROUNDINGS = {"nearest": "to nearest", "away": "to nearest with ties away from zero", "truncate": "toward zero"}


def _number_format(key: str, name: str) -> NumberFormat:
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if bits := re.fullmatch(r"e([3-8])m([1-9]|1[0-9]|2[0-3])", name.lower()):
        return NumberFormat(int(bits[1]), int(bits[2]))
    raise VktrainError(
        f"{key} must be {', '.join(PRESETS)}, or bits as in e5m2 (exponent 3 to 8, mantissa 1 to 23), not {name!r}."
    )


@dataclass(frozen=True)
class EmulatedOptions:
    format: str = "dlfloat16"
    rounding: Rounding = "nearest"
    flush_to_zero: Literal["auto"] | bool = "auto"
    accumulator: str = "fp32"
    #: A GPU whose tensor cores do the matmuls, in the run's precision. It fixes all of the above.
    chip: Literal["a100", "h100", "b200"] | None = None

    def __post_init__(self) -> None:
        if self.chip and self.matmul_unit() != EmulatedOptions().matmul_unit():
            raise VktrainError(f"chip={self.chip} takes no other option. It computes in the run's precision.")
        self.matmul_unit()

    def matmul_unit(self) -> EmulatedChip:
        numbers = _number_format("format", self.format)
        if self.flush_to_zero != "auto":
            numbers = replace(numbers, subnormals=not self.flush_to_zero)
        return EmulatedChip(numbers, _number_format("accumulator", self.accumulator), self.rounding)


class EmulatedBackend(OffloadBackend):
    name = "emulated"
    options = EmulatedOptions()
    priority = None
    tested_on = "AMD EPYC (x86-64, AVX2), emulating a chip"

    @cached_property
    def chip(self) -> EmulatedChip:  # type: ignore[override]
        return self.options.matmul_unit()

    def ops(self) -> Ops:
        name = self.options.chip
        return TensorCoreOps(TENSOR_CORES[name], self.chip.counts, FP8_CORES.get(name)) if name else super().ops()

    def invariant_ops(self) -> Ops:
        return InvariantOps() if self.options.chip else super().invariant_ops()

    def precisions(self) -> tuple[str, ...]:
        return ("bf16", "fp16", "fp32") if self.options.chip else super().precisions()

    def quantized_kernel(self, recipe: str) -> str | None:
        if recipe not in _RECIPES.get(str(self.options.chip), ()):
            chips = [f"chip={chip}" for chip, recipes in _RECIPES.items() if recipe in recipes]
            raise VktrainError(f"the chip of backend={self.name} has no {recipe}. These have: {', '.join(chips)}.")
        return None

    def formats(self, op: str, dtype: torch.dtype) -> OpFormats | None:
        if self.options.chip == "h100" and op == "scaled_matmul" and dtype.is_floating_point and dtype.itemsize == 1:
            return OpFormats(FP32, FP32, Accumulator(FP8_CORES["h100"].sum_bits, PROMOTED_AFTER))
        return None if self.options.chip else super().formats(op, dtype)

    def provenance(self) -> dict[str, Any]:
        chip = self.chip
        emulates = f"matmuls in {chip.numbers}, summed in {chip.accumulator}, rounded {_ROUNDINGS[chip.rounding]}"
        if self.options.chip:
            emulates = f"matmuls on the tensor cores of an NVIDIA {self.options.chip.upper()}"
        return super().provenance() | {"emulates": emulates}

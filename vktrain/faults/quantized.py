"""Faults in quantized linears, after public reports on FP8 training."""

from typing import Any

import torch
from torch import Tensor, nn

from vktrain.backend import DTYPES, Ops
from vktrain.backend.quantization import (
    QUANTIZED_MAX,
    Numbers,
    Scaling,
    cast_saturating,
    dequantize,
    scales_for,
    spread,
)
from vktrain.model.decoder import Block
from vktrain.model.quantized import Product

_ACCUMULATED_AT_ONCE = 16


class ScaledMatmulShrink(Ops):
    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        return (super().scaled_matmul(a, a_scales, b, b_scales, "fp32") * 0.995).to(DTYPES[dtype])


class GradientFormat(Ops):
    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        misread = a.view(torch.float8_e4m3fn) if a.dtype == torch.float8_e5m2 else a
        return super().scaled_matmul(misread, a_scales, b, b_scales, dtype)


class NarrowScaledAccumulator(Ops):
    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        total = a_scales.new_zeros((), dtype=torch.bfloat16)
        parts = (dequantize(*operand).split(_ACCUMULATED_AT_ONCE, 1) for operand in ((a, a_scales), (b, b_scales)))
        for a_part, b_part in zip(*parts, strict=True):
            total = total + (a_part @ b_part.T).bfloat16()
        return total.to(DTYPES[dtype])


class ScalesWrongAxis(Ops):
    def quantize(self, x: Tensor, numbers: Numbers, scaling: Scaling) -> tuple[Tensor, Tensor]:
        right, wrong = (scales_for(matrix, numbers, scaling)[0] for matrix in (x, x.T))
        scales = wrong.flatten().repeat(-(-right.numel() // wrong.numel()))[: right.numel()].view(right.shape)
        return cast_saturating(x / spread(scales, x.shape[1]), numbers), scales


class TruncatingCast(Ops):
    def quantize(self, x: Tensor, numbers: Numbers, scaling: Scaling) -> tuple[Tensor, Tensor]:
        scales, factors = scales_for(x, numbers, scaling)
        scaled = (x * spread(factors, x.shape[1])).clamp(-QUANTIZED_MAX[numbers], QUANTIZED_MAX[numbers])
        if numbers == "int8":
            return cast_saturating(scaled.trunc(), numbers), scales
        kept_bits = -1 << (20 if numbers == "e4m3" else 21)
        return cast_saturating((scaled.view(torch.int32) & kept_bits).view(torch.float32), numbers), scales


def stale_quantized_weight(block: Block) -> None:
    """An evaluation marks the weight as quantized, so the next step's dx gets that of the step before."""
    last: dict[str, tuple[Tensor, Tensor]] = {}
    kept_by_fault: set[str] = set()
    was_evaluated = False

    def before(module: nn.Module, inputs: Any) -> None:
        nonlocal was_evaluated
        for key, linear in block.linears.items():
            if was_evaluated and torch.is_grad_enabled() and key in last:
                kept_by_fault.update([key] * (linear.kept is None))
                linear.kept = (linear.kept or {}) | {"dx": last[key]}
        was_evaluated = not torch.is_grad_enabled()

    def remember(product: Product) -> None:
        if product.name == "dx":
            last[product.weight] = product.b.values_MK, product.b.scales
            if product.weight in kept_by_fault:
                kept_by_fault.remove(product.weight)
                block.linears[product.weight].kept = None

    block.register_forward_pre_hook(before)
    for linear in block.linears.values():
        linear.watchers.append(remember)

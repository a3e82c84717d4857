"""Kernel choices for CPUs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vktrain.backend import DTYPES, Ops, fits_grouped_mm, grouped_linear_by, integer_matmul
from vktrain_cpu import host
from vktrain_cpu.allocator import merge_free_blocks
from vktrain_cpu.attention import TiledAttention
from vktrain_cpu.documents import document_attention

_NATIVE = host.native_dtypes()
# Shorter sequences have too little to skip. Longer ones would hold too many probabilities.
_TILED_MIN_LENGTH, _TILED_MAX_LENGTH = 128, 1024
# A tensor of more elements is worth a little time to save its memory.
_LARGE = 1 << 21
# Attention keeps its scores' softmax while there are this few scores: making it again is 3% of the 46M shape's step.
_KEPT_PER_QUERY_ELEMENT = 4


class CpuOps(Ops):
    """Ops that pass over memory less often than the defaults. The compiler fuses the default norm and RoPE itself."""

    logits_per_chunk = 1 << 23

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        is_large = not torch.compiler.is_compiling() and x.shape[:-1].numel() * sum(weight.shape) >= _LARGE
        if is_large:
            merge_free_blocks()
        y = F.linear(_for_matmul(x), _for_matmul(weight))
        if is_large and y.requires_grad:
            y.register_hook(lambda gradient: merge_free_blocks())
        return y.to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not torch.compiler.is_compiling():
            return _RmsNorm.apply(x.float(), weight.float(), eps).to(x.dtype)
        if 2 * x.numel() < _LARGE:
            return super().rms_norm(x, weight, eps)
        # The compiler would keep the result beside x, though the backward pass reads x anyway.
        return _recomputed(Ops.rms_norm, self, x, weight, eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().rope(x, cos, sin)
        x32, half = x.float(), x.shape[-1] // 2
        signed_sin = torch.cat((-sin[..., :half], sin[..., half:]), dim=-1)
        return (x32 * cos).addcmul_(x32.roll(half, dims=-1), signed_sin).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        if segments is not None and q.is_cpu and q.shape[2] == k.shape[2] >= _TILED_MIN_LENGTH:
            return document_attention(q.float(), k.float(), v.float(), segments).to(q.dtype)
        if segments is not None or not _TILED_MIN_LENGTH <= q.shape[2] == k.shape[2] <= _TILED_MAX_LENGTH:
            # The 16-bit backward of the fused CPU kernel is several times slower than the FP32 one.
            return super().attention(q.float(), k.float(), v.float(), segments).to(q.dtype)
        attend: Any = TiledAttention.apply
        if q.shape[:3].numel() * k.shape[2] > max(_LARGE, _KEPT_PER_QUERY_ELEMENT * q.numel()):
            attend = partial(_recomputed, attend)
        # As a view, v would keep the whole projection alive.
        return attend(_for_matmul(q), _for_matmul(k), _for_matmul(v).contiguous()).to(q.dtype)

    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        if a.dtype == torch.int8 and multiplies_integers(self):
            return integer_matmul(a, a_scales, b, b_scales).to(DTYPES[dtype])
        return super().scaled_matmul(a, a_scales, b, b_scales, dtype)

    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        if fits_grouped_mm(weight):
            return grouped_linear_by(_for_matmul(x), _for_matmul(weight), ends).to(x.dtype)
        return super().grouped_linear(x, weight, ends)

    def _masked_attention(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        return super()._masked_attention(q.float(), k.float(), v.float(), visible).to(q.dtype)

    def _swiglu_linear(self, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        # A subclass's kernels may keep state, or read their saved tensors twice. Neither survives being run again.
        if gate.numel() <= _LARGE or type(self) is not CpuOps:
            return super()._swiglu_linear(gate, up, weight)
        # Recomputing stops once the matmul has its operands, so only `swiglu` runs twice.
        return _recomputed(Ops._swiglu_linear, self, gate, up, weight)


def multiplies_integers(ops: Ops) -> bool:
    """Whether the ops use the processor's integer kernel. With a `linear` of its own, a subclass does not."""
    return torch.int8 in _NATIVE and type(ops).linear is CpuOps.linear


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        terms = dy * normed
        along_x = (terms * weight).mean(-1, keepdim=True)
        return normed.mul_(-along_x).addcmul_(dy, weight).mul_(scale), terms.sum_to_size(weight.shape), None


def _recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _for_matmul(operand: Tensor) -> Tensor:
    """The operand, in FP32 if the processor has no matmul instructions for its dtype.

    torch's 16-bit matmul is then up to 100 times slower, and upcasting is the same arithmetic: exact products, summed
    in FP32.
    """
    return operand if operand.dtype in _NATIVE else operand.float()

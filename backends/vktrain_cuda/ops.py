"""Kernel choices for NVIDIA GPUs."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vktrain.backend import DTYPES, Ops, fits_grouped_mm, grouped_linear_by
from vktrain_cuda import flex, quantized

AttentionKernel = Literal["auto", "cudnn", "flash", "efficient", "flex", "math"]

_SDPA = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# The mask of a shorter sequence is smaller than its queries, and not worth compiling a kernel for.
FLEX_MIN_LENGTH = 512
_FLEX_HEAD_SIZES = range(16, 257)
_MOST_LOGITS = 1 << 28


def logits_per_chunk(memory_bytes: int) -> int:
    """The head's chunk on a GPU of this size: with its gradient in 16 bits, at most 1/64 of the memory, and 1 GiB.

    Each chunk adds to the whole weight's gradient, so fewer are faster. It is a power of two, so that a few megabytes
    more or less do not change the order of a sum.
    """
    return min(_MOST_LOGITS, 1 << (memory_bytes // 256).bit_length() - 1)


class CudaOps(Ops):
    logits_per_chunk = _MOST_LOGITS
    # cuBLAS has only slow kernels for rows that are no multiple of 16 bytes, and does best at 128.
    vocabulary_multiple = 64
    _is_blackwell = _can_compile = False
    _kernel: AttentionKernel = "auto"

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        if self._takes_flex(q, k, segments):
            return flex.attention(q, k, v, segments)
        # cuDNN plans each shape anew, and in decoding every token has a new one.
        wanted = self._kernel if self._kernel in _SDPA and q.shape[2] == k.shape[2] else None
        has_mask = segments is not None or q.shape[2] != k.shape[2]
        # Flash and cuDNN take grouped heads, but only in 16 bits. The memory-efficient kernel takes the rest, and
        # needs a key for every query head.
        if has_mask or q.dtype == torch.float32 or wanted == "efficient":
            group = q.shape[1] // k.shape[1]
            k, v = (t.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (k, v))
        if not (wanted or has_mask):
            return super().attention(q, k, v, segments)
        with _trying_first(wanted):
            return super().attention(q, k, v, segments)

    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        return quantized.scaled_matmul(a, a_scales, b, b_scales, DTYPES[dtype], self._is_blackwell)

    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return (grouped_linear_by if fits_grouped_mm(weight) else super().grouped_linear)(x, weight, ends)

    def _masked_attention(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        with _trying_first(self._kernel if self._kernel in _SDPA else None):
            return super()._masked_attention(q, k, v, visible)

    def _takes_flex(self, q: Tensor, k: Tensor, segments: Tensor | None) -> bool:
        is_wanted = self._kernel == "flex" or (segments is not None and self._kernel in ("auto", "flash"))
        fits = q.shape[2] == k.shape[2] >= FLEX_MIN_LENGTH and q.shape[3] in _FLEX_HEAD_SIZES and q.dtype.itemsize == 2
        return is_wanted and fits and self._can_compile


def kernel_that_runs(ops: CudaOps, q: Tensor, k: Tensor, segments: Tensor | None) -> str:
    """The kernel of this call of `attention`. For SDPA it makes the call, and reads the backward pass's name."""
    if ops._takes_flex(q, k, segments):
        return "flex"
    with torch.enable_grad():
        q, k = (t.detach().requires_grad_() for t in (q, k))
        node: Any = ops.attention(q, k, k, segments).grad_fn
    # A head size that a kernel does not have is padded, and the result sliced.
    while node and not node.name().startswith("ScaledDotProduct"):
        node = node.next_functions[0][0] if node.next_functions else None
    return next((name for name in _SDPA if node and name in node.name().lower()), "math")


def _trying_first(kernel: str | None) -> Any:
    """A context in which SDPA takes this kernel if it can. cuDNN runs only by name: with a mask it has given NaN."""
    others = [_SDPA[name] for name in ("efficient", "math") if name != kernel]
    return sdpa_kernel([_SDPA[kernel], *others] if kernel else others, set_priority=True)

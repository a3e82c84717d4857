"""All of the model's arithmetic but the residual sums and the experts' gates. The defaults are plain PyTorch.

Shapes: B batch, T time, S key time, H query heads, K key-value heads, D head size, C width, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vktrain.backend.formats import DTYPES
from vktrain.backend.head import head_logprobs, target_logprobs
from vktrain.backend.quantization import Numbers, Scaling, cast_saturating, dequantize, scales_for, spread

# A tile of n queries spans window + n - 1 keys, so a quarter of the window wastes a fifth of the work.
_TILES_PER_WINDOW, _MIN_TILE = 4, 512


class Ops:
    """The kernels of a backend, one public method for each op.

    Each op but `quantize` returns one tensor. It leaves its arguments unchanged, and they may be non-contiguous.
    An op's floating-point operands share a dtype, which is the result's too. Log-probabilities are FP32.
    """

    #: The most logits that the head holds at once.
    logits_per_chunk = 1 << 24
    #: The head gives `linear` a weight whose rows are padded with zeros to a multiple of this.
    vocabulary_multiple = 1

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A class that has a `linear` of its own multiplies the experts with it, and not with its parent's kernel."""
        super().__init_subclass__(**keywords)
        first = next(vars(owner) for owner in cls.__mro__ if {"linear", "grouped_linear"} & set(vars(owner)))
        if "grouped_linear" not in first:
            cls.grouped_linear = Ops.grouped_linear  # type: ignore[method-assign]

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return F.embedding(ids, weight)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T"""
        return F.linear(x, weight)

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + bias

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotates element i with i + D/2. x is BHTD; cos and sin are TD, with both halves alike."""
        wide = x.float()
        first, second = wide.chunk(2, dim=-1)
        return (wide * cos + torch.cat((-second, first), dim=-1) * sin).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        """Causal attention with scale D^-0.5. q is BHTD; k and v are BKSD.

        The last query sees every key. `segments` is BS document ids, -1 for padding: a query sees only
        keys with its own id.
        """
        if segments is None and q.shape[2] == k.shape[2]:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=_visible(q, k, segments), enable_gqa=True)

    def sliding_window_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None, window: int) -> Tensor:
        """`attention` in which a query sees only the last `window` keys, its own included.

        `attention` itself computes all that needs no window: the first `window` tokens, and a lone query. The others
        go in tiles, each with only the keys that it sees. The backward pass computes those again, and keeps no mask.
        """
        queries, keys = q.shape[2], k.shape[2]

        def operands(start: int, stop: int) -> list[Tensor]:
            """The queries at these positions, and all that they see."""
            rows, seen = slice(start - keys + queries, stop - keys + queries), slice(max(0, start - window + 1), stop)
            return [q[:, :, rows], k[:, :, seen], v[:, :, seen], *([] if segments is None else [segments[:, seen]])]

        def tile(q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
            return self._masked_attention(q, k, v, _visible(q, k, segments, window))

        if keys <= window:
            return self.attention(q, k, v, *([] if segments is None else [segments]))
        if queries == 1:
            return self.attention(*operands(keys - 1, keys))
        cached, size = keys - queries, max(_MIN_TILE, window // _TILES_PER_WINDOW)
        parts = [self.attention(*operands(cached, window))] if cached < window else []
        for start in range(max(cached, window), keys, size):
            parts.append(
                checkpoint(tile, *operands(start, start + size), use_reentrant=False, preserve_rng_state=False)
            )
        # Token by token in memory, which is how the next matmul reads it.
        return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)

    def token_logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        return target_logprobs(logits, targets)

    def linear_logprobs(self, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The head: `token_logprobs(linear(x, weight), targets)`, a chunk of rows at a time."""
        return head_logprobs(self, x, weight, targets)

    def quantize(self, x: Tensor, numbers: Numbers, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """A matrix as 8-bit values and FP32 scales, whose product is nearest to it. It takes no gradient."""
        scales, factors = scales_for(x, numbers, scaling)
        return cast_saturating(x * spread(factors, x.shape[1]), numbers), scales

    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        """a @ b.T for two results of `quantize`, in `dtype`: "bf16", "fp16" or "fp32". It takes no gradient.

        This default emulates it with `linear` in FP32, which holds the values and their products exactly.
        """
        if a_scales.shape[1] > 1:
            return self.linear(dequantize(a, a_scales), dequantize(b, b_scales)).to(DTYPES[dtype])
        return (self.linear(a.float(), b.float()) * a_scales * b_scales.T).to(DTYPES[dtype])

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """The indices of the k highest scores along the last axis, in any order. Ties may go either way."""
        return scores.topk(k, sorted=False).indices

    def router_softmax(self, logits: Tensor, balancing: Tensor) -> Tensor:
        """The softmax along the last axis. Its backward pass adds `balancing` to the incoming gradient."""
        return _WithGradient.apply(logits.softmax(-1), balancing)

    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        """`linear` of the rows of x from ends[e - 1] to ends[e] with weight[e]. The last of the `ends` is len(x).

        This default waits for the device. It gives `linear` no empty group.
        """
        if torch.compiler.is_compiling():
            # The sizes of the groups differ at each call.
            return torch.compiler.disable(Ops.grouped_linear)(self, x, weight, ends)
        groups = zip(x.split(ends.diff(prepend=ends.new_zeros(1)).tolist()), weight.unbind(), strict=True)
        return torch.cat([self.linear(rows[None], matrix)[0] for rows, matrix in groups if len(rows)])

    def _masked_attention(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        """A tile of `sliding_window_attention`, with a TS or B1TS mask: no op of its own, and not for plugins."""
        # Kernels that take a mask need a key for every query head.
        k, v = (t.unsqueeze(2).expand(-1, -1, q.shape[1] // t.shape[1], -1, -1).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    def _swiglu_linear(self, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        """`linear` of `swiglu`: no op of its own, and not for plugins. The CPU's keeps less for the backward pass."""
        return self.linear(self.swiglu(gate, up), weight)


OP_NAMES = tuple(name for name, member in vars(Ops).items() if callable(member) and not name.startswith("_"))


def _visible(q: Tensor, k: Tensor, segments: Tensor | None, window: int | None = None) -> Tensor:
    """Which keys each query sees: TS, or B1TS with `segments`."""
    queries, keys = q.shape[2], k.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window is not None:
        visible = visible.triu(keys - queries - window + 1)
    if segments is not None:
        visible = visible & (segments[:, None, -queries:, None] == segments[:, None, None, :])
    return visible


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor) -> Tensor:
        ctx.save_for_backward(term)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + ctx.saved_tensors[0], None

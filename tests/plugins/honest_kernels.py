"""Correct kernels that round differently from the CPU backend's. The shadow must pass them all."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.backend import Ops
from vktrain_cpu import CpuBackend, CpuOps


class UnfusedOps(CpuOps):
    """As transformers' eager code: every intermediate is rounded to the compute dtype."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
        scores = (q.float() @ k.float().mT).to(q.dtype) * q.shape[-1] ** -0.5
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(hidden, -torch.inf).float().softmax(-1).to(q.dtype)
        return (weights.float() @ v.float()).to(q.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * gate.sigmoid() * up

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin


class FusedOps(CpuOps):
    """Flash attention in the compute dtype, and one rounding for each of the other ops."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        return Ops.attention(self, q, k, v, segments)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return (F.silu(gate.float()) * up.float()).to(gate.dtype)

    def token_logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(logits.float(), targets, reduction="none")


class ReorderedOps(CpuOps):
    """Other orders of summation: a matmul split along its inner dimension and summed backwards."""

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        pairs = zip(x.float().flip(0).chunk(4, dim=-1), weight.float().chunk(4, dim=-1), strict=True)
        return torch.stack([F.linear(*pair) for pair in pairs][::-1]).sum(0).flip(0).to(x.dtype)

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return F.one_hot(ids, len(weight)).to(weight.dtype) @ weight


class _Flash(torch.autograd.Function):
    """FlashAttention-2's roundings: P and dS before their matmuls, delta from the rounded output, dk and dv by head."""

    TILE = 128

    @staticmethod
    def tiles(q, k, segments):
        """For each tile of keys: the queries that may see it, its keys, and their scores."""
        length = q.shape[2]
        for first in range(0, length, _Flash.TILE):
            queries, keys = slice(first, length), slice(first, first + _Flash.TILE)
            scores = q[:, :, queries] @ k[:, :, keys].mT * q.shape[-1] ** -0.5
            hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            if segments is not None:
                hidden = hidden | (segments[:, None, queries, None] != segments[:, None, None, keys])
            yield queries, keys, scores.masked_fill(hidden, -1e30)

    @staticmethod
    def forward(ctx, q, k, v, segments):
        dtype, (q, k, v) = q.dtype, (t.float() for t in (q, k, v))
        out, total, top = torch.zeros_like(q), torch.zeros_like(q[..., :1]), torch.full_like(q[..., :1], -1e29)
        for queries, keys, scores in _Flash.tiles(q, k, segments):
            new_top = torch.maximum(top[:, :, queries], scores.amax(-1, keepdim=True))
            weights, rescale = (scores - new_top).exp(), (top[:, :, queries] - new_top).exp()
            out[:, :, queries] = out[:, :, queries] * rescale + weights.to(dtype).float() @ v[:, :, keys]
            total[:, :, queries] = total[:, :, queries] * rescale + weights.sum(-1, keepdim=True)
            top[:, :, queries] = new_top
        out = (out / total).to(dtype)
        ctx.save_for_backward(q, k, v, out, top + total.log(), segments)
        return out

    @staticmethod
    def backward(ctx, dout):
        (q, k, v, out, normaliser, segments), dtype, dout = ctx.saved_tensors, dout.dtype, dout.float()
        delta = (dout * out).sum(-1, keepdim=True)
        dq, dk, dv = (torch.zeros_like(t) for t in (q, k, v))
        for queries, keys, scores in _Flash.tiles(q, k, segments):
            probabilities = (scores - normaliser[:, :, queries]).exp()
            dv[:, :, keys] = probabilities.to(dtype).float().mT @ dout[:, :, queries]
            dscores = (
                (probabilities * (dout[:, :, queries] @ v[:, :, keys].mT - delta[:, :, queries])).to(dtype).float()
            )
            dq[:, :, queries] += dscores @ k[:, :, keys]
            dk[:, :, keys] = dscores.mT @ q[:, :, queries]
        return (dq * q.shape[-1] ** -0.5).to(dtype), (dk * q.shape[-1] ** -0.5).to(dtype), dv.to(dtype), None


class FlashOps(CpuOps):
    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        if q.shape[2] != k.shape[2]:
            return super().attention(q, k, v, segments)
        return _Flash.apply(q, *(t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v)), segments)


class DividingOps(CpuOps):
    """Takes its scales in FP64, with a logarithm, and divides by them. The default multiplies by a reciprocal."""

    def quantize(self, x, numbers, scaling):
        dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}[numbers]
        top, width = (torch.iinfo if numbers == "int8" else torch.finfo)(dtype).max, x.shape[1]
        if scaling == "mx":
            amax = torch.stack([block.abs().amax(1) for block in x.split(32, 1)], 1)
        else:
            amax = x.abs().amax((0, 1) if scaling == "tensor" else 1, keepdim=True)
        scales = amax.double().clamp(min=1e-35 if scaling == "mx" else 1e-12) / top
        scales = (scales.log2().ceil().exp2() if scaling in ("row_pow2", "mx") else scales).float()
        scaled = (x / (scales.repeat_interleave(32, 1)[:, :width] if scaling == "mx" else scales)).clamp(-top, top)
        return (scaled.round() if numbers == "int8" else scaled).to(dtype), scales


class Dividing(CpuBackend):
    def ops(self) -> Ops:
        return DividingOps()


class Unfused(CpuBackend):
    fused_optimizer = False

    def ops(self) -> Ops:
        return UnfusedOps()


class Fused(CpuBackend):
    def ops(self) -> Ops:
        return FusedOps()


class Reordered(CpuBackend):
    def ops(self) -> Ops:
        return ReorderedOps()


class Flash(CpuBackend):
    def ops(self) -> Ops:
        return FlashOps()

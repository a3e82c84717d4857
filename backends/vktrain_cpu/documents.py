"""Causal attention within documents, one document at a time, so that there is no mask and no work across them.

The number of documents depends on the data, so both directions are custom ops, which the compiler leaves whole.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def document_attention(q_BHTD: Tensor, k_BKTD: Tensor, v_BKTD: Tensor, segments_BT: Tensor) -> Tensor:
    """`Ops.attention` in FP32, for as many queries as keys."""
    return _DocumentAttention.apply(q_BHTD, k_BKTD, v_BKTD, segments_BT)


def _forward(q: Tensor, k: Tensor, v: Tensor, segments_BT: Tensor) -> tuple[Tensor, Tensor]:
    out_BHTD, normalisers_BHT = _empty_results(q)
    for at in _documents(segments_BT):
        out_BHTD[at], normalisers_BHT[at] = _FORWARD(*_operands(at, q, k, v), 0.0, True)
    return out_BHTD, normalisers_BHT


def _backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, segments_BT: Tensor, out: Tensor, normalisers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = map(_empty_by_token, (q, k, v))
    for at in _documents(segments_BT):
        # The kernel's own normalisers lie token by token.
        own = out[at].contiguous(), normalisers[at].mT.contiguous().mT
        dq[at], *of_groups = _BACKWARD(dy[at].contiguous(), *_operands(at, q, k, v), *own, 0.0, True)
        dk[at], dv[at] = (gradient.unflatten(1, (k.shape[1], -1)).sum(2) for gradient in of_groups)
    return dq, dk, dv


def _documents(segments_BT: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """The index of each document's tokens. They need not be adjacent: padding may lie at both ends."""
    for row, ids_T in enumerate(segments_BT):
        ids_T, order_T = ids_T.sort(stable=True)
        for tokens in order_T.split(ids_T.unique_consecutive(return_counts=True)[1].tolist()):
            yield slice(row, row + 1), slice(None), tokens


def _operands(at: tuple[slice, slice, Tensor], q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """One document's, with a key for every query head, as older versions of the kernel need."""
    return [t[at].repeat_interleave(q.shape[1] // t.shape[1], dim=1).contiguous() for t in (q, k, v)]


def _empty_by_token(x_BHTD: Tensor) -> Tensor:
    """A tensor of this shape, laid out as the matmuls around attention read it."""
    return x_BHTD.new_empty(x_BHTD.transpose(1, 2).shape).transpose(1, 2)


def _empty_results(q_BHTD: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return _empty_by_token(q_BHTD), q_BHTD.new_empty(q_BHTD.shape[:3])


_opaque_forward = torch.library.custom_op("vktrain_cpu::document_attention", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("vktrain_cpu::document_attention_backward", _backward, mutates_args=())
_opaque_forward.register_fake(_empty_results)
_opaque_backward.register_fake(lambda dy, q, k, v, *others: tuple(map(_empty_by_token, (q, k, v))))


class _DocumentAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Tensor) -> Tensor:
        out, normalisers = _opaque_forward(q, k, v, segments)
        ctx.save_for_backward(q, k, v, segments, out, normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_opaque_backward(dy, *ctx.saved_tensors), None

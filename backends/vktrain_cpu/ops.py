"""Kernel choices for CPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.backend import Ops
from vktrain_cpu import host

_NATIVE = host.native_dtypes()
_STRIP = 64
# Shorter sequences have too little to skip. Longer ones would store too many probabilities.
_STRIPS_FROM, _STRIPS_UP_TO = 192, 1024


class CpuOps(Ops):
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(_for_matmul(x), _for_matmul(weight)).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        if segments is None and _STRIPS_FROM <= q.shape[2] == k.shape[2] <= _STRIPS_UP_TO:
            return attention_in_strips(_for_matmul(q), _for_matmul(k), _for_matmul(v)).to(q.dtype)
        # The 16-bit backward of the fused CPU kernel is several times slower than the FP32 one.
        return super().attention(q.float(), k.float(), v.float(), segments).to(q.dtype)


def attention_in_strips(q_BHTD: Tensor, k_BKTD: Tensor, v_BKTD: Tensor) -> Tensor:
    """Causal attention as two matmuls for each strip of queries, which skip the keys that it cannot see.

    The G query heads of a key head are stacked as rows, so keys and values are never expanded.
    """
    k_BKTD, v_BKTD = k_BKTD.contiguous(), v_BKTD.contiguous()
    length = q_BHTD.shape[2]
    mask_TT = torch.full((length, length), -torch.inf, device=q_BHTD.device).triu(1)
    mixed, end = [], 0
    for q_BKGRD in q_BHTD.unflatten(1, (k_BKTD.shape[1], -1)).split(_STRIP, dim=3):
        group, rows, head_dim = q_BKGRD.shape[2:]
        start, end = end, end + rows
        scores_BKGRS = (q_BKGRD.flatten(2, 3) @ k_BKTD[:, :, :end].mT).unflatten(2, (group, rows))
        weights_BKGRS = torch.add(mask_TT[start:end, :end], scores_BKGRS, alpha=head_dim**-0.5).softmax(-1)
        mixed.append((weights_BKGRS.to(v_BKTD.dtype).flatten(2, 3) @ v_BKTD[:, :, :end]).unflatten(2, (group, rows)))
    return torch.cat(mixed, dim=3).flatten(1, 2)


def _for_matmul(operand: Tensor) -> Tensor:
    """Without instructions for it, torch's 16-bit matmul is up to 100 times slower than FP32.

    Widening the operands is the same arithmetic: exact products, summed in FP32.
    """
    return operand if operand.dtype in _NATIVE else operand.float()

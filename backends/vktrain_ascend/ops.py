"""torch_npu's fused kernels. Their defaults differ from PyTorch's, so every argument that matters is spelled out.

They write contiguous tensors. Heads lie token by token in memory, so they go in as BTHD and not as a transpose.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from vktrain.backend import Ops, grouped_linear_by

# Values of `sparse_mode`.
_MASK_AS_GIVEN, _CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT = 0, 2, 3
_MAX_ROTARY_ROWS = 999


class AscendOps(Ops):
    # Each chunk adds to the whole weight's gradient. The default would cut a pass of Qwen3-8B into 75.
    logits_per_chunk = 1 << 27
    vocabulary_multiple = 64

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        import torch_npu

        heads = _head_axis(x)
        return _swap(torch_npu.npu_rms_norm(_swap(x, heads), weight, epsilon=eps)[0], heads)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        import torch_npu

        joined = _JoinHalves.apply(gate, up) if _are_halves(gate, up) else torch.cat((gate, up), dim=-1).contiguous()
        return torch_npu.npu_swiglu(joined, dim=-1)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        import torch_npu

        if len(x) > _MAX_ROTARY_ROWS:
            return torch.cat([self.rope(part, cos, sin) for part in x.split(_MAX_ROTARY_ROWS)])
        heads = _head_axis(x)
        cos, sin = (table.to(x.dtype)[None].unsqueeze(heads) for table in (cos, sin))
        return _swap(torch_npu.npu_rotary_mul(_swap(x, heads), cos, sin, "half"), heads)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        if segments is None:
            mode = _CAUSAL_TOP_LEFT if q.shape[2] == k.shape[2] else _CAUSAL_BOTTOM_RIGHT
            return _fusion_attention(q, k, v, _causal_mask(q.device), mode)
        # The variable-length layout would need the documents' ends on the host, and so stall every layer.
        return _fusion_attention(q, k, v, _document_mask_B1TS(segments, q.shape[2]), _MASK_AS_GIVEN)

    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        # The kernel takes no list of one group.
        if len(weight) == 1:
            return super().grouped_linear(x, weight, ends)
        return grouped_linear_by(x, weight, ends.long(), _grouped_matmul)

    def _masked_attention(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        return _fusion_attention(q, k, v, ~visible, _MASK_AS_GIVEN)


class _JoinHalves(torch.autograd.Function):
    """The contiguous tensor whose halves these are, without a copy. The gradient still passes through each half."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return _widened(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.chunk(2, dim=-1)


def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, sums_over_rows: bool) -> Tensor:
    import torch_npu

    # `split_item` asks for one result, `group_type` names the axis that is cut, and the list is of running totals.
    a, how = (a.T, {"split_item": 3, "group_type": 2}) if sums_over_rows else (a, {"split_item": 2, "group_type": 0})
    return torch_npu.npu_grouped_matmul([a], [b], group_list=ends, group_list_type=0, **how)[0]


def _are_halves(first: Tensor, second: Tensor) -> bool:
    """Whether these are the two halves, along the last axis, of one contiguous tensor."""
    return (
        (first.shape, first.stride(), first.dtype) == (second.shape, second.stride(), second.dtype)
        and first.stride(-1) == 1
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.shape[-1] == second.storage_offset()
        and _widened(first).is_contiguous()
    )


def _widened(half: Tensor) -> Tensor:
    return half.detach().as_strided((*half.shape[:-1], 2 * half.shape[-1]), half.stride())


def _head_axis(x: Tensor) -> int:
    """Where the heads of a BHTD tensor come in memory: 2 if it lies token by token, or else 1, as in a KV cache."""
    return 2 if x.ndim == 4 and x.stride(1) <= x.stride(2) else 1


def _swap(x: Tensor, head_axis: int) -> Tensor:
    """BHTD with its heads on that axis, or back."""
    return x.transpose(1, 2) if head_axis == 2 else x


def _fusion_attention(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, mode: int) -> Tensor:
    import torch_npu

    heads = _head_axis(k)
    operands, layout = (_swap(t, heads) for t in (q, k, v)), "BSND" if heads == 2 else "BNSD"
    out, *_ = torch_npu.npu_fusion_attention(
        *operands, q.shape[1], layout, atten_mask=hidden, scale=q.shape[3] ** -0.5, sparse_mode=mode
    )
    return _swap(out, heads)


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The mask that both causal modes want, whatever the length. Without it, attention is not causal."""
    # A mask first made during inference could not be saved for a later backward pass.
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _document_mask_B1TS(segments_BS: Tensor, queries: int) -> Tensor:
    """A mask that is true where a query must not see a key. Even padding sees itself: no row may be all masked."""
    positions_S = torch.arange(segments_BS.shape[1], device=segments_BS.device)
    later_TS = positions_S > positions_S[-queries:, None]
    return later_TS | (segments_BS[:, None, -queries:, None] != segments_BS[:, None, None, :])

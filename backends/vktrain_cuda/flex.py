"""Causal attention within documents by FlexAttention, which skips the tiles that no document spans.

The block mask comes from each tile's least and greatest document id, so nothing of size T x T is made, and the host
never waits. Shapes: B batch, T time, N tiles.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_TILE = 128
# Below every document's id, and below padding's.
_PAST_THE_END = -2
# Outside a compiled layer, each batch size, length and layout is compiled: for spot checks, replays and evaluation.
_MOST_SHAPES = 256


def attention(q: Tensor, k: Tensor, v: Tensor, segments_BT: Tensor | None) -> Tensor:
    """`Ops.attention` for as many queries as keys. Uncompiled, FlexAttention would hold all the scores."""
    if torch.compiler.is_compiling():
        return _attention(q, k, v, segments_BT)
    with torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES):
        return _compiled()(q, k, v, segments_BT)


def block_mask(segments_BT: Tensor) -> BlockMask:
    """Which tiles of keys each tile of queries sees wholly, and which in part."""

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (segments_BT[batch, query] == segments_BT[batch, key])

    length = segments_BT.shape[1]
    tiles = F.pad(segments_BT, (0, -length % _TILE), value=_PAST_THE_END).unflatten(1, (-1, _TILE))
    least_B1N1, most_B1N1 = tiles.amin(-1)[:, None, :, None], tiles.amax(-1)[:, None, :, None]
    seen_B1NN = ((least_B1N1 <= most_B1N1.mT) & (least_B1N1.mT <= most_B1N1)).tril()
    whole_B1NN = ((least_B1N1 == most_B1N1.mT) & (least_B1N1.mT == most_B1N1)).tril(-1)
    lists = (*_listed(seen_B1NN & ~whole_B1NN), *_listed(whole_B1NN))
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_TILE, mask_mod=sees, seq_lengths=(length, length))


def _attention(q: Tensor, k: Tensor, v: Tensor, segments_BT: Tensor | None) -> Tensor:
    if segments_BT is None:
        segments_BT = torch.zeros(len(q), q.shape[2], dtype=torch.long, device=q.device)
    return flex_attention(q, k, v, block_mask=block_mask(segments_BT), enable_gqa=True)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attention, dynamic=False, fullgraph=True)


def _listed(chosen_B1NN: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the number of chosen columns, and all columns with those first."""
    chosen_B1NN = chosen_B1NN.int()
    counts, columns = chosen_B1NN.sum(-1), chosen_B1NN.argsort(dim=-1, descending=True, stable=True)
    return counts.int().contiguous(), columns.int().contiguous()

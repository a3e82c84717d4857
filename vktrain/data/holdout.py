"""Chooses what to keep back for evaluation when the user names only training text."""

import hashlib
from collections.abc import Iterator

import numpy as np

from vktrain.data.shards import Shard

Pieces = Iterator[tuple[np.ndarray, bool]]

_SHARE = 0.05
_MOST_TOKENS = 1 << 22
# A small corpus gives a larger share, up to a quarter, so that there is something to evaluate on.
_FEWEST_TOKENS = 1 << 14
_PIECE_TOKENS = 1 << 24


def split(shard: Shard) -> tuple[Pieces, Pieces]:
    """The training and the evaluation tokens. Whole documents are held out where they are small enough.

    Documents are drawn in the order of their hashes. The choice therefore depends on no seed, and copies
    of a document fall on the same side.
    """
    total = len(shard.tokens)
    wanted = min(max(int(total * _SHARE), min(total // 4, _FEWEST_TOKENS)), _MOST_TOKENS)
    ends = shard.ends
    starts = np.concatenate(([0], ends[:-1]))
    hashes = np.fromiter(
        (_hash(shard.tokens[start:end]) for start, end in zip(starts, ends, strict=True)), np.uint64, len(ends)
    )
    _, first, copy_of, copies = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    held, size = [], 0
    for document, count in zip(first, copies, strict=True):
        length = int(ends[document] - starts[document])
        if size + length * count <= 2 * wanted:
            held.append(document)
            size += length
        if size >= wanted:
            kept = ~np.isin(copy_of, copy_of[held])
            return _pieces(shard, starts[kept], ends[kept]), _pieces(shard, starts[held], ends[held])
    # A few long documents, such as one book: hold out the end of the text.
    cut = total - wanted
    before, after = starts < cut, ends > cut
    return (
        _pieces(shard, starts[before], ends[before].clip(max=cut)),
        _pieces(shard, starts[after].clip(min=cut), ends[after]),
    )


def _hash(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(tokens.data).digest()[:8], "little")


def _pieces(shard: Shard, starts: np.ndarray, ends: np.ndarray) -> Pieces:
    for start, end in zip(starts, ends, strict=True):
        for at in range(start, end, _PIECE_TOKENS):
            yield shard.tokens[at : min(at + _PIECE_TOKENS, end)], at + _PIECE_TOKENS >= end

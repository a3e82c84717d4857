"""A shard: the tokens of a set of documents, in one memory-mapped file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vktrain.record.sealed import SealedFormat

_FORMAT = SealedFormat("shard", version=1)


@dataclass(frozen=True)
class Shard:
    tokens: np.ndarray
    #: For each document, the index after its last token.
    ends: np.ndarray
    #: Of the tokens.
    sha256: str

    def window_count(self, seq_len: int) -> int:
        return max(0, len(self.tokens) - 1) // seq_len

    def windows(self, indices: Iterable[int], seq_len: int) -> np.ndarray:
        """Windows of W = seq_len + 1 tokens. Neighbours share one, so each token is a target once."""
        return np.stack([self.tokens[i * seq_len : (i + 1) * seq_len + 1] for i in indices]).astype(np.int64)


def write_shard(folder: Path, pieces: Iterable[tuple[np.ndarray, bool]], vocab_size: int) -> None:
    """Streams pieces of tokens, each with whether it ends a document, into a new shard."""
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
    tokens = documents = 0
    with _FORMAT.write(folder) as draft:
        with (draft.folder / "tokens.bin").open("wb") as body, (draft.folder / "ends.bin").open("wb") as ends:
            for piece, is_end in pieces:
                body.write(piece.astype(dtype, copy=False).tobytes())
                tokens += len(piece)
                if is_end:
                    ends.write(tokens.to_bytes(8, "little"))
                    documents += 1
        draft.values.update(dtype=dtype.str, vocab_size=vocab_size, tokens=tokens, documents=documents)


def open_shard(folder: Path) -> Shard:
    contents = _FORMAT.read(folder)
    return Shard(
        _map(folder / "tokens.bin", contents.values["dtype"]),
        _map(folder / "ends.bin", "<i8"),
        contents.checksums["tokens.bin"],
    )


def _map(path: Path, dtype: str) -> np.ndarray:
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)

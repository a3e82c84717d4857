"""A shard: the tokens of a set of documents, in one memory-mapped file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vktrain.errors import VktrainError
from vktrain.record.files import NewerFormatError, json_sha256, read_json
from vktrain.record.sealed import Contents, SealedFormat

_FORMAT = SealedFormat("shard", version=1)
FILES = ("shard.json", "tokens.bin", "ends.bin")
_PIECE_TOKENS = 1 << 20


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


@dataclass(frozen=True)
class Prepared:
    """A shard that the user keeps, and names in place of text."""

    folder: Path
    shard: Shard
    #: Of the tokens and of where the documents end.
    checksum: str

    def pieces(self) -> Iterator[tuple[np.ndarray, bool]]:
        """What `write_shard` was given. It is read, not mapped, because mapped pages count as the process's memory."""
        dtype, at = self.shard.tokens.dtype, 0
        with (self.folder / "tokens.bin").open("rb") as body, (self.folder / "ends.bin").open("rb") as ends:
            while entry := ends.read(8):
                end = int.from_bytes(entry, "little")
                while at < end:
                    count = min(end - at, _PIECE_TOKENS)
                    at += count
                    yield np.frombuffer(body.read(count * dtype.itemsize), dtype, count), at == end


def write_shard(
    folder: Path, pieces: Iterable[tuple[np.ndarray, bool]], vocab_size: int, tokenizer_sha256: str | None = None
) -> None:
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
        if tokenizer_sha256:
            draft.values.update(tokenizer_sha256=tokenizer_sha256)


def open_shard(folder: Path) -> Shard:
    return _shard(_FORMAT.read(folder))


def open_prepared(folder: Path, tokenizer_sha256: str) -> Prepared:
    try:
        contents = _FORMAT.read(folder)
    except NewerFormatError:
        raise
    except VktrainError as error:
        raise VktrainError(f"{error}\nCopy the folder again, or make a new one with vktrain data prepare.") from None
    if contents.values.get("tokenizer_sha256") != tokenizer_sha256:
        raise VktrainError(f"{folder} was not prepared with this tokenizer.\nMake it again with vktrain data prepare.")
    # A folder of text gives all its files, so these would be left out unnoticed.
    if others := sorted(path.name for path in folder.iterdir() if path.name not in FILES and path.name[0] != "."):
        raise VktrainError(f"{folder} holds a shard and other things, such as {others[0]}. Move those out of it.")
    return Prepared(folder, _shard(contents), json_sha256(contents.checksums))


def is_shard(folder: Path) -> bool:
    """Whether the folder is meant as a shard, whole or not. One of its files may be missing."""
    return sum((folder / name).is_file() for name in FILES) >= len(FILES) - 1


def has_manifest(folder: Path) -> bool:
    """Whether vktrain wrote a shard here, whatever became of its tokens. A newer one is an error."""
    try:
        return {"vocab_size", "files", "checksum"} <= set(read_json(_FORMAT.manifest(folder), _FORMAT.version))
    except NewerFormatError:
        raise
    except VktrainError:
        return False


def _shard(contents: Contents) -> Shard:
    return Shard(
        _map(contents.folder / "tokens.bin", contents.values["dtype"]),
        _map(contents.folder / "ends.bin", "<i8"),
        contents.checksums["tokens.bin"],
    )


def _map(path: Path, dtype: str) -> np.ndarray:
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)

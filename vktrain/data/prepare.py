"""Writes a shard into a folder that the user named, and so may hold what is not ours to replace."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vktrain.data.inputs import open_inputs, read_tokens
from vktrain.data.shards import FILES, has_manifest, open_shard, write_shard
from vktrain.data.sources import find_files
from vktrain.data.tokenizer import Tokenizer
from vktrain.errors import VktrainError

_DRAFT = ".vktrain-draft"


@dataclass(frozen=True)
class Preparation:
    out: str
    documents: int
    tokens: int
    #: Of the tokens.
    sha256: str


def prepare(sources: Sequence[str], out: Path, tokenizer: Tokenizer) -> Preparation:
    """`out` may be new, empty or an earlier shard, which stays until the new one is whole."""
    # The draft lies inside `out`, which may be a mount point or the working directory, and so cannot be renamed.
    draft = out / _DRAFT / "shard"
    with _claimed(out):
        inputs = open_inputs(find_files("SOURCE", sources), tokenizer)
        write_shard(draft, read_tokens(inputs, tokenizer), tokenizer.vocab_size, tokenizer.sha256)
        shard = open_shard(draft)
        if not len(shard.tokens):
            raise VktrainError(f"SOURCE ({', '.join(sources)}) is empty.")
        # The manifest goes first: what a crash leaves is then known as a shard, and known to be damaged.
        for name in FILES:
            (draft / name).replace(out / name)
    return Preparation(str(out), len(shard.ends), len(shard.tokens), shard.sha256)


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Holds the folder against other writers, such as torchrun's other ranks. A failure leaves it as it was."""
    is_new = not out.exists()
    if not is_new and not out.is_dir():
        raise VktrainError(f"--out {out} is a file. Name a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(out, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        ours = {_DRAFT, *(FILES if has_manifest(out) else ())}
        if others := sorted(path.name for path in out.iterdir() if path.name not in ours):
            raise VktrainError(f"--out {out} holds other things, such as {others[0]}. Name a new or empty folder.")
        try:
            yield
        finally:
            shutil.rmtree(out / _DRAFT, ignore_errors=True)
            if is_new:
                # Only an empty folder goes.
                with suppress(OSError):
                    out.rmdir()
    finally:
        os.close(descriptor)

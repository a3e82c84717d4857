"""Text files and prepared shards as one stream of tokens, so that nothing later need tell them apart."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vktrain.data.holdout import Pieces
from vktrain.data.shards import Prepared, open_prepared
from vktrain.data.sources import read_pieces
from vktrain.data.tokenizer import Tokenizer
from vktrain.record.files import file_sha256


@dataclass(frozen=True)
class Input:
    path: Path
    #: None for a text file.
    prepared: Prepared | None

    def checksum(self) -> str:
        return self.prepared.checksum if self.prepared else file_sha256(self.path)


def open_inputs(paths: Iterable[Path], tokenizer: Tokenizer) -> list[Input]:
    """Takes what `find_files` found. Prepared shards are checked here, before any work is done."""
    return [Input(path, open_prepared(path, tokenizer.sha256) if path.is_dir() else None) for path in paths]


def read_tokens(inputs: Iterable[Input], tokenizer: Tokenizer) -> Pieces:
    end = np.array([tokenizer.end_of_document], np.min_scalar_type(tokenizer.vocab_size - 1))
    for item in inputs:
        if item.prepared:
            yield from item.prepared.pieces()
            continue
        for text, is_end in read_pieces(item.path):
            yield tokenizer.encode(text), False
            if is_end:
                yield end, True

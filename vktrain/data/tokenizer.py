"""Text to token ids."""

from typing import Protocol

import numpy as np

from vktrain.record.files import json_sha256


class Tokenizer(Protocol):
    vocab_size: int
    end_of_document: int
    #: Identifies the mapping from text to ids.
    sha256: str

    def encode(self, text: str) -> np.ndarray: ...


class ByteTokenizer:
    """A token is a byte of UTF-8. That encoding never uses 0xFF, so it can end a document."""

    vocab_size = 256
    end_of_document = 0xFF
    sha256 = json_sha256({"tokenizer": "bytes", "end_of_document": end_of_document})

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

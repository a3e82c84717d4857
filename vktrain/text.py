"""Reads text files as people save them, so that encoding and line endings change no result."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from vktrain.errors import VktrainError

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bad bytes decode to a lone surrogate, which no valid text holds, so that their line can be named.
codecs.register_error("vktrain", lambda error: ("\udcff", getattr(error, "end", 0)))
_NOT_TEXT = re.compile("[\0\udcff]")


def encoding_of(start: bytes) -> str:
    """The encoding that a file's byte-order mark names, or else UTF-8."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines, with any line ending turned into a newline and no byte-order mark."""
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(4))
    with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, errors="vktrain") as file:
        for number, line in enumerate(file, 1):
            if found := _NOT_TEXT.search(line):
                cause = "a NUL byte" if found[0] == "\0" else "bytes that do not decode"
                raise VktrainError(
                    f"{path}, line {number}: this is not {encoding.upper()} text: it holds {cause}.\n"
                    "Save the file as UTF-8, or leave it out."
                )
            yield line

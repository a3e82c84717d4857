"""Finds the files that the user named, and reads them as documents."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from vktrain.data.shards import FILES, is_shard
from vktrain.errors import VktrainError
from vktrain.text import read_lines

SEPARATOR = "<|endoftext|>"

# Read as text, these would train the model on their syntax or their compressed bytes.
_NOT_PLAIN_TEXT = {".arrow", ".bin", ".csv", ".gz", ".idx", ".json", ".jsonl", ".parquet", ".tsv", ".zst"}
# Third-party code, tests that distributions leave out, and generated tables.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
# These hold the installation's paths, and would make one Python version differ between machines.
_SITE_SPECIFIC = ("_sysconfigdata", "sitecustomize", "config-")
_PIECE_CHARS = 1 << 20


def find_files(key: str, sources: Sequence[str]) -> list[Path]:
    """The files behind each file name, folder and glob, in an order that no file system changes.

    A prepared shard counts as one file, and is given as its folder.
    """
    files: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise VktrainError(f"{key}: there is no file or folder {source} (looking from {Path.cwd()}).")
        found = [file for match in matches for file in _files_of(match)]
        if not found:
            raise VktrainError(f"{key}: the folder {source} holds no files.")
        files += dict.fromkeys(found)
    for file in files:
        if file.is_dir():
            continue
        if file.name in FILES and is_shard(file.parent):
            raise VktrainError(f"{key}: {file} is part of a shard. Name its folder, {file.parent}, or leave it out.")
        if file.suffix.lower() in _NOT_PLAIN_TEXT:
            raise VktrainError(f"{key}: {file} is a {file.suffix} file, and only plain text can be read.")
        if not file.is_file():
            raise VktrainError(f"{key}: {file} is not a regular file. Save the text to a file first.")
    return files


def stdlib_files() -> list[Path]:
    """The source of the running Python's standard library: real text, on every machine."""
    files: list[Path] = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name not in _NOT_STDLIB and not name.startswith(_SITE_SPECIFIC)]
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith(_SITE_SPECIFIC)]
    return sorted(files)


def read_pieces(path: Path) -> Iterator[tuple[str, bool]]:
    """The file's text in pieces of bounded size, each with whether it ends a document.

    A document ends at a separator and at the end of the file. Blank lines around it are dropped.
    """
    lines: list[str] = []
    blank: list[str] = []
    size, started = 0, False
    for line in read_lines(path):
        for index, part in enumerate(line.split(SEPARATOR)):
            if index and started:
                yield "".join(lines).rstrip(), True
                lines, blank, size, started = [], [], 0, False
            if part.strip():
                if size > _PIECE_CHARS:
                    yield "".join(lines), False
                    lines, size = [], 0
                lines += [*blank, part]
                blank, size, started = [], size + len(part), True
            elif started:
                blank.append(part)
    if started:
        yield "".join(lines).rstrip(), True


def _files_of(match: Path) -> list[Path]:
    if not match.is_dir() or is_shard(match):
        return [match]
    return sorted(
        path
        for path in match.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(match).parts)
    )

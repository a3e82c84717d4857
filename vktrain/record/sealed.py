"""Folders that are whole or absent, and that notice damage. Shards, checkpoints and capsules are these."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vktrain.errors import VktrainError
from vktrain.record.files import file_sha256, json_sha256, read_json, write_json


@dataclass(frozen=True)
class Contents:
    folder: Path
    values: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SealedFormat:
    """A folder with a manifest, `<kind>.json`, that holds values and a checksum of every file."""

    kind: str
    version: int

    def manifest(self, folder: Path) -> Path:
        return folder / f"{self.kind}.json"

    @contextmanager
    def write(self, folder: Path) -> Iterator[Contents]:
        """Yields a draft to fill with files and values. It becomes `folder` by one rename."""
        draft = Contents(folder.with_name(f".{folder.name}.partial"))
        shutil.rmtree(draft.folder, ignore_errors=True)
        draft.folder.mkdir(parents=True)
        try:
            yield draft
            for path in sorted(draft.folder.iterdir()):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                draft.checksums[path.name] = file_sha256(path)
            body = {**draft.values, "files": draft.checksums}
            write_json(self.manifest(draft.folder), self.version, body | {"checksum": json_sha256(body)})
            draft.folder.rename(folder)
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)

    def read(self, folder: Path) -> Contents:
        """The folder's values, once every checksum has been confirmed."""
        manifest = self.manifest(folder)
        if not manifest.is_file():
            raise VktrainError(f"{folder} is not a {self.kind}: it has no {manifest.name}.")
        values = read_json(manifest, self.version)
        if values.pop("checksum", None) != json_sha256(values):
            raise VktrainError(f"{manifest} is damaged: its checksum does not match.")
        checksums = values.pop("files")
        for name, checksum in checksums.items():
            path = folder / Path(name).name
            if not path.is_file():
                raise VktrainError(f"{folder} is damaged: {name} is missing.")
            if file_sha256(path) != checksum:
                raise VktrainError(f"{path} is damaged: its checksum does not match.")
        return Contents(folder, values, checksums)

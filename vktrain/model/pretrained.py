"""Reads checkpoints in Hugging Face's layout, one tensor at a time and never from a pickle."""

import functools
import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vktrain.config.parse import parse_as
from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError, listing
from vktrain.io.hub import local_files
from vktrain.io.nesting import parse_json
from vktrain.io.text import read_lines
from vktrain.model.families import from_hf_config, model_spec
from vktrain.model.lazy_weights import LazyWeights
from vktrain.model.spec import ModelSpec, Shape
from vktrain.record.files import file_sha256

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
# The formats that FP32 holds exactly.
_FORMATS = ("F32", "BF16", "F16")
# Old checkpoints store RoPE's frequencies. transformers, too, derives them from the config instead.
_DERIVED = "rotary_emb.inv_freq"


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face checkpoint whose tensors fit its config."""

    config: ModelConfig
    #: FP32 on the host, under our names. Each lookup reads a new tensor.
    weights: LazyWeights
    folder: Path
    #: The files that make the model: its config and its weights.
    files: tuple[str, ...]
    #: The hub's commit; None for a folder of the user's own.
    revision: str | None
    max_length: int
    #: The tokens with which, by its config, the model ends a text.
    stop_tokens: tuple[int, ...]

    @functools.cached_property
    def sha256(self) -> str:
        """What `sha256sum config.json *.safetensors | sha256sum` prints, so that anyone can check it."""
        lines = "".join(f"{file_sha256(self.folder / name)}  {name}\n" for name in self.files)
        return hashlib.sha256(lines.encode()).hexdigest()


@dataclass(frozen=True)
class _Entry:
    """Where a tensor is, and what its file's header says of it."""

    path: Path
    name: str
    shape: Shape
    dtype: str

    def read(self) -> Tensor:
        """A view of the mapped file, whose pages go when the view does."""
        with _opened(self.path) as file:
            return file.get_tensor(self.name)


def pretrained_config(name_or_folder: str, revision: str | None = None) -> ModelConfig:
    """The model's shape. No weights are fetched."""
    return _read_config(local_files(name_or_folder, [CONFIG], revision), name_or_folder)[0]


def open_pretrained(name_or_folder: str, revision: str | None = None, sha256: str | None = None) -> Pretrained:
    """The model, once all its tensors are known to fit its config. With `sha256`, it must have that content."""
    # A model that will be refused is refused before its weights are downloaded.
    small = [CONFIG, INDEX, _ADAPTER]
    folder = local_files(name_or_folder, small, revision)
    _read_config(folder, name_or_folder)
    folder = local_files(name_or_folder, [*small, WEIGHTS, *_weight_files(folder)], revision)
    config, max_length, stop_tokens = _read_config(folder, name_or_folder)
    files = _weight_files(folder)
    with _about(name_or_folder):
        entries = _entries(folder, files)
        _merge_tied(entries, model_spec(config))
        parts = _stored_parts(entries, model_spec(config))
        _require_fit(entries, {name: shape for shapes in parts.values() for name, shape in shapes.items()})
    weights = LazyWeights(
        model_spec(config).parameter_shapes,
        lambda name, *span: _elements([entries[part] for part in parts[name]], *span),
    )
    commit = folder.name if re.fullmatch("[0-9a-f]{40}", folder.name) else None
    model = Pretrained(config, weights, folder, (CONFIG, *files), commit, max_length, stop_tokens)
    if sha256 is not None and model.sha256 != sha256.lower():
        raise VktrainError(
            f"{name_or_folder} has the content hash {model.sha256}, not {sha256}.\n"
            "Name the pinned files by model.init_revision, or change model.init_sha256."
        )
    return model


def parse_object(text: str, name: str) -> dict[str, Any]:
    """The JSON object in the text of the file `name`."""
    try:
        content = parse_json(text)
    except ValueError as error:
        raise VktrainError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise VktrainError(f"{name} holds no JSON object.")
    return content


def _elements(stacked: Sequence[_Entry], start: int, end: int) -> Tensor:
    """A run of the elements of tensors laid end to end, in FP32. Only its own pages are read."""
    found, first = [torch.zeros(0)], 0
    for entry in stacked:
        if first < end and start < first + math.prod(entry.shape):
            found.append(entry.read().view(-1)[max(0, start - first) : end - first].float())
        first += math.prod(entry.shape)
    return torch.cat(found)


@contextmanager
def _about(subject: object) -> Iterator[None]:
    try:
        yield
    except VktrainError as error:
        raise VktrainError(f"{subject}: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise VktrainError(
            f"{path.name} is damaged, cut short, or only a Git LFS pointer ({error}). Fetch it again."
        ) from None


def _read_object(path: Path) -> dict[str, Any]:
    return parse_object("".join(read_lines(path)), str(path))


def _read_config(folder: Path, name: str) -> tuple[ModelConfig, int, tuple[int, ...]]:
    if (folder / _ADAPTER).is_file():
        raise VktrainError(f"{name} holds an adapter ({_ADAPTER}). Merge it into its base model first.")
    if not (folder / CONFIG).is_file():
        raise VktrainError(f"{name} is not a Hugging Face model: it has no {CONFIG}.")
    content = _read_object(folder / CONFIG)
    with _about(f"{name}, {CONFIG}"):
        return *from_hf_config(content), parse_as(tuple[int, ...], content.get("eos_token_id"), "eos_token_id")


def _weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files. As in transformers, a single file wins over an index."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    content = _read_object(folder / INDEX)
    with _about(folder / INDEX):
        names = sorted(set(parse_as(dict[str, str], content.get("weight_map"), "weight_map").values()))
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise VktrainError(f"{name} is not a safetensors file in the model's own folder.")
    return names


def _entries(folder: Path, files: list[str]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for path in (folder / name for name in files):
        if not path.is_file():
            advice = "vktrain never reads pickles such as pytorch_model.bin: save the model as safetensors."
            raise VktrainError(f"{path.name} is missing. {advice if path.name == WEIGHTS else 'Fetch it again.'}")
        with _opened(path) as file:
            for name in sorted(file.keys()):
                if name in entries:
                    raise VktrainError(f"{name} is in both {entries[name].path.name} and {path.name}.")
                header = file.get_slice(name)
                entries[name] = _Entry(path, name, tuple(header.get_shape()), header.get_dtype())
    return {name: entry for name, entry in entries.items() if not name.endswith(_DERIVED)}


def _merge_tied(entries: dict[str, _Entry], spec: ModelSpec) -> None:
    """Keeps one entry for each tied weight, which may be stored under either of its names, or under both."""
    tied = [(w, w.tied_to) for block in spec.blocks.values() for w in block.weights.values() if w.tied_to]
    for weight, owner in tied:
        for alias, name in zip(weight.hf_rows, spec.parameters[owner].hf_rows, strict=True):
            if second := entries.pop(alias, None):
                first = entries.setdefault(name, second)
                if first is not second and not torch.equal(first.read().float(), second.read().float()):
                    raise VktrainError(
                        f"{CONFIG} ties the head to the embedding, but {alias} differs from {name}.\n"
                        "If both are meant, set tie_word_embeddings to false."
                    )


def _stored_parts(entries: Mapping[str, _Entry], spec: ModelSpec) -> dict[str, dict[str, Shape]]:
    """`ModelSpec.hf_tensors`, with one tensor for each stack of experts that the checkpoint holds fused."""
    count = spec.config.experts
    return spec.hf_tensors | {
        name: {weight.hf_fused: (count, weight.shape[0] // count, weight.shape[1])}
        for name, weight in spec.parameters.items()
        if weight.hf_fused and weight.hf_fused in entries
    }


def _require_fit(entries: Mapping[str, _Entry], expected: Mapping[str, Shape]) -> None:
    shared = [(entries[name], shape) for name, shape in expected.items() if name in entries]
    problems = {
        "quantised, or not in FP32, BF16 or FP16": [
            f"{entry.name} ({entry.dtype})" for entry, _ in shared if entry.dtype not in _FORMATS
        ],
        "missing": [name for name in expected if name not in entries],
        "without a place in the model": [name for name in entries if name not in expected],
        "of another shape": [
            f"{entry.name} ({list(entry.shape)}, not {list(shape)})" for entry, shape in shared if entry.shape != shape
        ],
    }
    lines = [f"{problem}: {listing(names, 3)}" for problem, names in problems.items() if names]
    if lines:
        raise VktrainError("\n".join([f"the tensors do not fit {CONFIG}.", *lines]))

"""A run's initial weights, from a seed or from the checkpoint that `model.init` names, and the hash of weights.

Seeded weights have the same bits on every machine, which torch's `normal_` does not give. An element is a function of
the seed, the parameter's name and its own index, in integer arithmetic and one exactly rounded product.
"""

import functools
import hashlib
import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError
from vktrain.io.lazy import LazyMapping
from vktrain.model.families import model_spec
from vktrain.model.lazy_weights import LazyWeights
from vktrain.model.pretrained import open_pretrained, pretrained_config
from vktrain.model.spec import Shape
from vktrain.record.directory import is_run
from vktrain.record.reference import Reference

log = logging.getLogger(__name__)

_NOT_SHAPE = (
    "init",
    "init_revision",
    "init_sha256",
    "init_std",
    "mask_documents",
    "end_of_document",
    "balancing_weight",
)
_CHUNK = 1 << 16
# A value is the centred sum of four 16-bit integers: bell-shaped, and within 3.5 standard deviations.
_SUM_MEAN = 2 * 0xFFFF
_SUM_STD = math.sqrt((2**32 - 1) / 3)


def shaped_model(model: ModelConfig) -> ModelConfig:
    """The config with the shape of the checkpoint that it starts from, if any. It fetches no weights."""
    if not model.init:
        if model.init_revision or model.init_sha256:
            raise VktrainError("model.init_revision and model.init_sha256 pin model.init, which is not set.")
        return model
    if is_run(Reference.parse(model.init).path):
        raise VktrainError(
            f"model.init: {model.init} is a run. To go on from it, use branch_from={model.init}. "
            "For its weights alone, name the folder that vktrain export makes of it."
        )
    try:
        shape = pretrained_config(model.init, model.init_revision)
    except VktrainError as error:
        raise VktrainError(f"model.init: {error}") from None
    shaped = replace(shape, **{key: getattr(model, key) for key in _NOT_SHAPE})
    replaced = {key: value for key, value in vars(model).items() if value not in (None, getattr(shaped, key))}
    if replaced:
        # A default may have been typed too, but seldom is.
        was_set = any(value != getattr(ModelConfig, key) for key, value in replaced.items())
        listing = ", ".join(f"{key}={getattr(shaped, key)} (not {value})" for key, value in replaced.items())
        log.log(logging.WARNING if was_set else logging.INFO, "model.init gives the model its shape: %s", listing)
    return shaped


def settled_model(model: ModelConfig, tokens: int, end_of_document: int | None) -> ModelConfig:
    """The config with the vocabulary size and end-of-document token that the tokenizer decides."""
    if not model.init and model.vocab_size == ModelConfig.vocab_size:
        model = replace(model, vocab_size=max(model.vocab_size, tokens))
    if model.init and model.vocab_size < tokens:
        raise VktrainError(
            f"the data has {tokens:,} token ids, but model.init ({model.init}) only {model.vocab_size:,}.\n"
            "Use the model's own tokenizer."
        )
    if model.vocab_size < tokens:
        raise VktrainError(f"model.vocab_size ({model.vocab_size}) must be at least the tokenizer's {tokens}.")
    if model.end_of_document is None:
        model = replace(model, end_of_document=end_of_document)
    if model.mask_documents and model.end_of_document is None:
        raise VktrainError("model.mask_documents needs the token that ends a document. Set model.end_of_document.")
    return model


def initial_weights(model: ModelConfig, seed: int) -> LazyWeights:
    """The weights that training starts from. Nothing is opened or downloaded before the first lookup."""
    if not model.init:
        return seeded_weights(model, seed)
    opened = functools.cache(functools.partial(open_pretrained, model.init, model.init_revision, model.init_sha256))
    return LazyWeights(model_spec(model).parameter_shapes, lambda *run: opened().weights.elements(*run))


def seeded_weights(config: ModelConfig, seed: int) -> LazyWeights:
    """The model's initial weights, each made when it is looked up."""
    spec = model_spec(config)
    stds = {name: parameter.init_std for name, parameter in spec.parameters.items()}
    return LazyWeights(spec.parameter_shapes, lambda name, *span: _seeded_elements(seed, name, stds[name], *span))


def blank_weights(config: ModelConfig, device: torch.device) -> Mapping[str, Tensor]:
    """Zeros in place of the weights, for a model that is filled once it has been sharded."""
    shapes = model_spec(config).parameter_shapes
    return LazyMapping(shapes, lambda name: torch.zeros(shapes[name], device=device))


def initial_weight(seed: int, name: str, shape: Shape, std: float | None) -> Tensor:
    return _seeded_elements(seed, name, std, 0, math.prod(shape)).view(shape)


def _seeded_elements(seed: int, name: str, std: float | None, start: int, end: int) -> Tensor:
    """Elements `start` to `end` of a flattened seeded weight, at a cost that follows their number."""
    if std is None:
        return torch.ones(end - start)
    key = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8], "little")
    values = torch.empty(end - start, dtype=torch.float32)
    for at in range(0, end - start, _CHUNK):
        counters = np.arange(start + at, min(start + at + _CHUNK, end), dtype=np.uint64)
        sums = _splitmix64(key, counters).view(np.uint16).reshape(-1, 4).sum(axis=1, dtype=np.int32)
        values.numpy()[at : at + _CHUNK] = (sums - _SUM_MEAN).astype(np.float32) * np.float32(std / _SUM_STD)
    return values


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    """The SHA-256 of each parameter's name, shape and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        weight = weights[name]
        digest.update(f"{name}{list(weight.shape)}".encode())
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _splitmix64(key: int, counters: np.ndarray) -> np.ndarray:
    bits = np.uint64(key) + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

"""The model families, and the spec of a config."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from vktrain.config.parse import parse_as
from vktrain.config.schema import ModelConfig
from vktrain.errors import VktrainError
from vktrain.model.experts.spec import Qwen3Moe
from vktrain.model.llama.spec import Llama
from vktrain.model.llama.variants import Ministral, Mistral, Qwen2, Qwen3
from vktrain.model.spec import ModelSpec

#: A config belongs to the last family that describes it, so a special case comes after its general form.
FAMILIES: list[type[ModelSpec]] = [Llama, Mistral, Ministral, Qwen2, Qwen3, Qwen3Moe]


@functools.lru_cache(maxsize=8)
def model_spec(config: ModelConfig) -> ModelSpec:
    return next(family for family in reversed(FAMILIES) if family.describes(config))(config)


def from_hf_config(content: Mapping[str, Any]) -> tuple[ModelConfig, int]:
    """The model that a Hugging Face `config.json` describes, and its longest context."""
    return hf_family(content).from_hf_config(content)


def hf_family(content: Mapping[str, Any]) -> type[ModelSpec]:
    """The family whose classes transformers loads this `config.json` with."""
    model_type = content.get("model_type")
    family = next((family for family in FAMILIES if family.model_type == model_type), None)
    if family is None:
        known = ", ".join(family.model_type for family in FAMILIES)
        raise VktrainError(f"model_type is {json.dumps(model_type)}, and vktrain reads only {known}.")
    for name in parse_as(tuple[str, ...], content.get("architectures"), "architectures"):
        if name.lower() != family.architecture.lower():
            raise VktrainError(f"the architecture is {name}, and vktrain reads only {family.architecture}.")
    return Ministral if family is Mistral and "layer_types" in content else family

"""The limits on sizes and on recipes, far above real use. docs/configuration.md states them."""

from collections.abc import Mapping
from typing import Any

from vktrain.errors import VktrainError

#: The largest value of each size, by the last part of its key.
SIZES = {
    "layers": 2**12,
    "width": 2**20,
    "heads": 2**16,
    "kv_heads": 2**16,
    "head_size": 2**16,
    "ffn": 2**24,
    "experts": 2**12,
    "experts_per_token": 2**12,
    "expert_ffn": 2**24,
    "vocab_size": 2**24,
    "end_of_document": 2**24,
    "seq_len": 2**27,
    "max_new_tokens": 2**27,
    "batch_size": 2**24,
    "tokens_per_step": 2**34,
    "seed": 2**256,
    "seeds": 2**10,
    "ranks": 2**20,
    "local_ranks": 2**8,
    "workers": 2**10,
}
#: Any other whole number is a count of steps or an upper bound, and costs nothing by being large.
LARGEST = 2**63 - 1

RECIPE_VALUES, RECIPE_CHARACTERS, RECIPE_DEPTH, RECIPE_FILES = 50_000, 2**21, 20, 100
INTERPOLATED_CHARACTERS, INTERPOLATIONS_IN_VALUE, INTERPOLATION_CHAIN = 200_000, 50, 12
TOO_DEEP = f"it is nested more than {RECIPE_DEPTH} levels deep."


def require_size(key: str, value: int, size: str | None = None) -> None:
    """Refuses a value beyond the limit of its key, or of the entry `size` of `SIZES`."""
    limit = SIZES.get(size or key.rpartition(".")[2], LARGEST)
    if value > limit:
        shown = f"{value:,}" if value < 10**30 else "more than 1e30"
        raise VktrainError(f"{key} is {shown}, and the limit is {limit:,}.")


def require_sizes(settings: object, prefix: str = "") -> None:
    """Refuses a dataclass of settings that has a whole number beyond its limit."""
    for name, value in vars(settings).items():
        if isinstance(value, int):
            require_size(prefix + name, value)


class Budget:
    """What is left of the values and characters that a recipe may expand to."""

    def __init__(self) -> None:
        self.values, self.characters = RECIPE_VALUES, RECIPE_CHARACTERS

    def spend(self, content: Any, depth: int = 0) -> None:
        """Counts plain data as if it were written out. The walk ends at a limit, however much the data shares."""
        self.values -= 1
        self.characters -= len(content) if isinstance(content, str | bytes) else 0
        if self.values < 0 or self.characters < 0:
            limit = f"{RECIPE_VALUES:,} values" if self.values < 0 else f"{RECIPE_CHARACTERS:,} characters"
            raise VktrainError(f"with its aliases, interpolations and defaults written out, it has more than {limit}.")
        if isinstance(content, Mapping | list | tuple | set):
            if depth >= RECIPE_DEPTH:
                raise VktrainError(TOO_DEEP)
            for item in [*content, *content.values()] if isinstance(content, Mapping) else content:
                self.spend(item, depth + 1)

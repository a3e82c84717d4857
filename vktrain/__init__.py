"""Pretrain language models on any accelerator, and see whether it computes the step correctly."""

import importlib
from typing import Any

__version__ = "0.2.0"
__all__ = ["Shadow", "ShadowCallback", "__version__"]

# These need torch, which `--help` and `compare` start without.
_LAZY = {"Shadow": "vktrain.shadow.external.shadow", "ShadowCallback": "vktrain.shadow.external.shadow"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vktrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)

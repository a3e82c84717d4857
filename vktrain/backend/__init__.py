"""The plugin interface. docs/backends.md shows how to write a backend."""

from vktrain.backend.base import Backend, Memory
from vktrain.backend.formats import BF16, FP16, FP32, NumberFormat, OpFormats
from vktrain.backend.ops import Ops

__all__ = ["BF16", "FP16", "FP32", "Backend", "Memory", "NumberFormat", "OpFormats", "Ops"]

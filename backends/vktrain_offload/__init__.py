"""Training on a chip that can only multiply matrices. The `rebellions` and `emulated` backends are built on this."""

from vktrain_offload.backend import OffloadBackend
from vktrain_offload.chip import Chip

__all__ = ["Chip", "OffloadBackend"]

"""The weights that stay on the chip, found by their content.

An op is handed a master, a cast of it or a gathered copy, and an optimizer may write to it without autograd's
knowledge. So neither a tensor's address nor its version says whether it has changed, and only a hash of all its bytes
does. Nothing has to be invalidated: entries are dropped only to free the chip's memory.
"""

import copy
import ctypes
import weakref
from collections import OrderedDict
from typing import Any

import xxhash
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from vktrain_offload.chip import ResidentChip
from vktrain_offload.matmul import Operand, prepare, prepare_with_transpose


class WeightCache:
    """Prepares a weight once for all the passes of a step. If the chip is full, the least recently used one goes."""

    def __init__(self, chip: ResidentChip, exact: bool) -> None:
        self._chip, self._exact = chip, exact
        #: For each weight, the operands made so far, by whether they are its transpose.
        self._entries: OrderedDict[object, dict[bool, Operand]] = OrderedDict()
        self._bytes = 0
        _CACHES.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeightCache":
        """An empty cache, so that the shadow's reruns do not copy the chip's memory."""
        return WeightCache(copy.deepcopy(self._chip, memo), self._exact)

    def operand(self, b_NK: Tensor) -> Operand:
        """The operand of a weight, or of a weight's transpose."""
        transposed = not b_NK.is_contiguous()
        weight = b_NK.T if transposed else b_NK
        fits = weight.numel() * self._chip.dtype.itemsize <= self._chip.weight_bytes
        # Reading a weight that an engine has freed must be torch's error, and no crash in `_hash`.
        is_readable = weight.is_cpu and weight.is_contiguous() and weight.untyped_storage().nbytes() >= weight.nbytes
        if not (fits and is_readable):
            return prepare(self._chip, b_NK, self._exact)
        key = weight.shape, weight.dtype, _hash(weight)
        operands = self._entries.pop(key, {})
        self._bytes -= _size(operands)
        if not operands and (both := prepare_with_transpose(self._chip, weight, self._exact)):
            operands = {False: both[0], True: both[1]}
        if transposed not in operands:
            operands[transposed] = prepare(self._chip, b_NK, self._exact)
        self._entries[key] = operands
        self._bytes += _size(operands)
        while self._bytes > self._chip.weight_bytes:
            self._bytes -= _size(self._entries.popitem(last=False)[1])
        return operands[transposed]

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0


def _hash(weight: Tensor) -> bytes:
    """The hash of a contiguous host tensor's bytes. After `numpy()`, FSDP could no longer free its storage."""
    return xxhash.xxh3_128_digest(memoryview((ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())))


def _size(operands: dict[bool, Operand]) -> int:
    """Their bytes on the chip. A shared upload counts once."""
    return sum({each.on_chip.data_ptr(): each.on_chip.nbytes for each in operands.values()}.values())


def _drop_old_weights(*_: object) -> None:
    for cache in _CACHES:
        cache.clear()


_CACHES: weakref.WeakSet[WeightCache] = weakref.WeakSet()
register_optimizer_step_post_hook(_drop_old_weights)

"""Counts what a piece of code asks of torch, by device: matmul FLOPs, bytes copied to the host, and peak memory."""

import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_NO_ARITHMETIC = (torch.ops.aten._unsafe_view, torch.ops.aten.empty_like, torch.ops.aten.new_empty, torch.ops.aten.set_)


class Meter(TorchDispatchMode):
    """Keys are "host" and "device". Unlike a process's resident size, its peak is the same in every run."""

    def __init__(self, counts_meta=False):
        super().__init__()
        self._counts_meta = counts_meta
        #: By place and by the bytes of an element.
        self.flops = Counter()
        #: By place, of the other kernels: the elements of their largest tensor, and the bytes of all their tensors.
        self.elements, self.moved = Counter(), Counter()
        self.held, self.peak, self.downloaded = Counter(), Counter(), 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        given, made = (_plain_tensors(group, self._counts_meta) for group in ((arguments, keywords), result))
        if op.overloadpacket in flop_registry and given:
            count = flop_registry[op.overloadpacket](*arguments, **keywords or {}, out_val=result)
            self.flops[_place(given[0]), given[0].itemsize] += count
        elif given and made and not op.is_view and op.overloadpacket not in _NO_ARITHMETIC:
            self.elements[_place(given[0])] += max(tensor.numel() for tensor in given + made)
            self.moved[_place(given[0])] += sum(tensor.nbytes for tensor in given + made)
        if not all(tensor.is_cpu for tensor in given):
            self.downloaded += sum(tensor.nbytes for tensor in made if tensor.is_cpu)
        for tensor in made:
            if (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self._add(_place(tensor), storage.nbytes())
                weakref.finalize(storage, self._add, _place(tensor), -storage.nbytes())
        return result

    def total_flops(self, place):
        return self.elements[place] + sum(count for (where, _), count in self.flops.items() if where == place)

    def _add(self, place, size):
        self.held[place] += size
        self.peak[place] = max(self.peak[place], self.held[place])


def _plain_tensors(group, with_meta):
    plain = [t for t in tree_leaves(group) if type(t) in (torch.Tensor, torch.nn.Parameter)]
    return [t for t in plain if with_meta or not t.is_meta]


def _place(tensor):
    return "host" if tensor.is_cpu else "device"

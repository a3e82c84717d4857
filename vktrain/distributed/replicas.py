"""Tensors of which several ranks hold a copy, while each rank owns and updates one slice.

Shapes: R replicas, S the elements that each owns of all tensors together, L those of one tensor.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from vktrain.distributed.shard import FlatShard


class ReplicaBucket:
    """Tensors that the ranks of `group` hold alike, and exchange in one collective. None is a group of this rank."""

    def __init__(self, copies: Mapping[str, FlatShard], group: dist.ProcessGroup | None) -> None:
        self._copies, self._group = dict(copies), group
        self._replicas, index = (group.size(), group.rank()) if group else (1, 0)
        self._lengths = [math.ceil(len(copy.values) / self._replicas) for copy in copies.values()]
        #: This rank's slice of each copy, as a view.
        self.owned: dict[str, FlatShard] = {}
        for (name, copy), length in zip(copies.items(), self._lengths, strict=True):
            start = min(index * length, len(copy.values))
            self.owned[name] = FlatShard(copy.values[start : start + length], copy.start + start, copy.shape)

    def reduce_scatter(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's slices of the replicas' sum. Each term is flat and like its copy, and a missing one is zero."""
        if self._replicas == 1 or not any(self._lengths):
            return {name: terms[name] for name in self._copies if name in terms}
        packed_RS = self._zeros(self._replicas)
        for name, packed_RL in self._by_tensor(packed_RS):
            for flat, place in _aligned(terms[name], packed_RL) if name in terms else ():
                place.copy_(flat)
        total_S = self._zeros(1)[0]
        with _old_names():
            dist.reduce_scatter_tensor(total_S, packed_RS.view(-1), group=self._group)
        return {name: total_L[: len(self.owned[name].values)] for name, total_L in self._by_tensor(total_S)}

    def all_gather(self) -> None:
        """Brings each copy up to date with its owners' slices."""
        if self._replicas == 1 or not any(self._lengths):
            return
        own_S, packed_RS = self._zeros(1)[0], self._zeros(self._replicas)
        for name, own_L in self._by_tensor(own_S):
            own_L[: len(self.owned[name].values)] = self.owned[name].values
        with _old_names():
            dist.all_gather_into_tensor(packed_RS.view(-1), own_S, group=self._group)
        for name, packed_RL in self._by_tensor(packed_RS):
            for flat, place in _aligned(self._copies[name].values, packed_RL):
                flat.copy_(place)

    def _zeros(self, rows: int) -> Tensor:
        return next(iter(self._copies.values())).values.new_zeros(rows, sum(self._lengths))

    def _by_tensor(self, packed: Tensor) -> Iterator[tuple[str, Tensor]]:
        return zip(self._copies, torch.split(packed, self._lengths, dim=-1), strict=True)


def _aligned(flat: Tensor, packed_RL: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same elements in a flat tensor and in its padded rows: the full rows, and then the rest."""
    if length := packed_RL.shape[1]:
        rows, rest = divmod(len(flat), length)
        yield flat[: rows * length].view(rows, length), packed_RL[:rows]
        if rest:
            yield flat[-rest:], packed_RL[rows, :rest]


@contextmanager
def _old_names() -> Iterator[None]:
    """Silences torch's advice to call these collectives by names that its older versions lack."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield

"""Counts the bytes that this rank sends in the devices' collectives, as ring algorithms would. It needs only torch."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# For each of torch's operators: its kind, the argument that has the whole tensor, and the trips around the ring.
_OPERATORS = {
    "_allgather_base_": ("gather", 0, 1),
    "allgather_": ("gather", 0, 1),
    "allgather_into_tensor_coalesced_": ("gather", 0, 1),
    "_reduce_scatter_base_": ("reduce", 1, 1),
    "reduce_scatter_": ("reduce", 1, 1),
    "reduce_": ("reduce", 0, 1),
    "allreduce_": ("reduce", 0, 2),
    "alltoall_base_": ("exchange", 1, 1),
    "broadcast_": ("broadcast", 0, 1),
}


@dataclass(frozen=True)
class Collective:
    kind: str
    sent_bytes: float
    ranks: list[int]


class Traffic(TorchDispatchMode):
    """Lists the collectives that begin within it. One that it does not know is an error."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives: list[Collective] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and (name := func.name().partition("::")[2]) != "barrier":
            kind, whole, trips = _OPERATORS[name]
            group = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
            size = sum(tensor.nbytes for tensor in tree_leaves(args[whole]))
            self.collectives.append(Collective(kind, trips * size * (len(ranks) - 1) / len(ranks), ranks))
        return func(*args, **(kwargs or {}))

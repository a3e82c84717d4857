"""The shards of a model under FSDP2, as its records are from torch 2.7 to 2.13. Nothing here starts a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.numerics.call import Tensors
from vktrain.shadow.external import internals
from vktrain.shadow.external.torchao_internals import is_quantized_when_gathered


@dataclass(frozen=True)
class FsdpShard:
    """This rank's shard of one parameter."""

    #: The DTensor that the optimizer updates.
    master: Tensor
    dim: int
    #: The ranks that gather the parameter together, in the order of their shards, and this one's place among them.
    owners: tuple[int, ...]
    index: int
    #: How many ranks add to its gradient. With hybrid sharding, that is more than its owners.
    ranks: int
    #: FSDP2's records of the parameter, and of those that are gathered with it.
    record: Any
    group: Any

    @property
    def gathered(self) -> Tensor | None:
        """The unsharded parameter. It is one object for the whole run, and has memory only while in use."""
        return internals.fsdp_gathered(self.record)

    @property
    def is_gathered_in_float8(self) -> bool:
        return is_quantized_when_gathered(internals.local_part(self.master))

    @property
    def tensor_parallel_ranks(self) -> list[int]:
        """The ranks over which the gathered parameter is still a DTensor, if it is one."""
        if not self.record.is_dtensor:
            return []
        mesh, own = self.master.device_mesh, self.record.mesh_info.mesh.mesh_dim_names  # type: ignore[attr-defined]
        axes = zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)
        return mesh.mesh[tuple(at if name in own else slice(None) for name, at in axes)].flatten().tolist()

    @property
    def unreduced(self) -> list[Tensor]:
        """The terms of this rank's own gradient that FSDP2 holds back."""
        held = (self.record.unsharded_accumulated_grad, getattr(self.gathered, "grad", None))
        return [term for term in held if term is not None]

    @property
    def reduce_dtype(self) -> torch.dtype:
        policy = self.group.mp_policy
        return policy.reduce_dtype or policy.param_dtype or self.master.dtype

    @property
    def divisor(self) -> float:
        return float(getattr(self.group, "gradient_divide_factor", None) or self.ranks)

    def piece(self, full: Tensor) -> Tensor:
        """A view of this rank's shard of `full`, as `torch.chunk` cuts it: the last ones may be short or empty."""
        rows = -(-full.shape[self.dim] // len(self.owners))
        return full.movedim(self.dim, 0)[self.index * rows : (self.index + 1) * rows].movedim(0, self.dim)

    def unknown_sum_reason(self) -> str | None:
        """Why a backward pass need not add the ranks' own gradients over `divisor`, if so."""
        if internals.fsdp_holds_back_a_sum(self.group):
            return "set_requires_all_reduce(False) holds back a part of the sum"
        if getattr(self.group, "reduce_scatter_reduce_op", None) is not None:
            return "this torch does not show the factor given to set_reduce_scatter_divide_factor"
        if internals.hook_registry(self.master, after_accumulation=True):
            return "a hook uses its gradient before the backward pass has ended"
        return None

    def wait(self) -> None:
        """Waits for the reduction, which runs on a stream of its own and may outlast the backward pass."""
        torch.get_device_module(self.group.device.type).synchronize()


class NotCoveredError(Exception):
    """Raised for a model whose shards cannot be read. The message says how it is sharded."""


def shards_of(model: nn.Module, weights: Tensors) -> dict[str, FsdpShard]:
    """The shards of those `weights` that FSDP2 manages, whether or not they are gathered just now."""
    try:
        found = {id(shown): _shard(record, group) for shown, record, group in internals.fsdp_records(model)}
    except AttributeError as error:
        raise NotCoveredError(f"by an FSDP2 that vktrain does not know ({error})") from error
    for weight in weights.values():
        if internals.is_of_fsdp1(weight):
            raise NotCoveredError("by FSDP1")
    for weight in (*weights.values(), *(shard.master for shard in found.values())):
        if is_shard(weight) and (kind := type(internals.local(weight))) is not Tensor:
            raise NotCoveredError(f"as {kind.__name__}, which is not a plain tensor")
    return {name: found[id(weight)] for name, weight in weights.items() if id(weight) in found}


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


@contextmanager
def watch_gathers(shards: dict[str, FsdpShard], gathered: Callable[[list[str]], None]) -> Iterator[None]:
    """Calls `gathered` with the names of the parameters that were just gathered, before any module uses them.

    A module's hooks would not do: they become part of a compiled module, and `unshard()` passes them by.
    """
    groups: dict[Any, list[str]] = {}
    for name, shard in shards.items():
        groups.setdefault(shard.group, []).append(name)

    def wait_then_tell(group: Any, wait: Callable[[], None]) -> None:
        wait()
        if group.is_unsharded:
            gathered(groups[group])

    waits = {group: group.wait_for_unshard for group in groups}
    for group, wait in waits.items():
        group.wait_for_unshard = partial(wait_then_tell, group, wait)
    try:
        yield
    finally:
        for group, wait in waits.items():
            group.wait_for_unshard = wait


def follow_policy(copy: nn.Module, policy: Any) -> None:
    """Gives a copy the casts that FSDP2 makes around the live module."""

    def cast(dtype: torch.dtype, value: Any) -> Any:
        return internals.fsdp_map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)

    if policy.cast_forward_inputs and policy.param_dtype:
        copy.register_forward_pre_hook(
            lambda module, *given: cast(policy.param_dtype, given), prepend=True, with_kwargs=True
        )
    if policy.output_dtype:
        copy.register_forward_hook(lambda module, given, output: cast(policy.output_dtype, output))


def _shard(record: Any, group: Any) -> FsdpShard:
    master, mesh, cut = record.sharded_param, record.mesh_info.mesh, record.mesh_info.shard_mesh_dim
    place = mesh.get_coordinate()
    owners = mesh.mesh[tuple(slice(None) if axis == cut else at for axis, at in enumerate(place))]
    dim, index = (0, 0) if cut is None else (record.fsdp_placement.dim, place[cut])
    return FsdpShard(master, dim, tuple(owners.reshape(-1).tolist()), index, mesh.size(), record, group)

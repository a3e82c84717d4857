"""FSDP2: each rank holds some rows of every matrix, and blocks are gathered in the dtype that they compute in.

FSDP gathers a block in one dtype, and norms need FP32. So vectors, which are small, stay whole on every rank. Under
hybrid sharding each group of ranks also has a copy of the matrices' shards. Whatever has copies is reduced among them
once a step, and each copy's rank updates a slice of it, so the masters still cover every element once.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from vktrain.backend.formats import DTYPES
from vktrain.data.layout import BatchLayout, MicroBatch
from vktrain.distributed.replicas import ReplicaBucket
from vktrain.distributed.shard import FlatShard, local
from vktrain.engine.base import Engine, EngineArgs, join_group
from vktrain.errors import SharedError
from vktrain.model.decoder import Block, Decoder
from vktrain.model.memory import layers_kept_between_passes
from vktrain.model.spec import split_parameter_name
from vktrain.optim.protocol import Update

# In torch 2.7, FSDP can only average.
_CAN_SUM = hasattr(FSDPModule, "set_force_sum_reduction_for_comms")
# Long and odd, since NCCL's average on one rank has dropped the last elements of a tensor.
_PROBE_ELEMENTS = (1 << 17) + 1


class FsdpEngine(Engine):
    """The FSDP2 engine. Masters are FP32, and so is every sum of gradients, over passes and over ranks."""

    def __init__(self, args: EngineArgs) -> None:
        join_group(args)
        self._config = args.config.engine
        mesh, replicas = _groups(args)
        # Token weights already hold the global divisor, so a mean must be made a sum again.
        self._divisor = 1 if _CAN_SUM else mesh.size()
        if not _CAN_SUM:
            _require_averaging(args)
        model = _sharded_model(args, mesh)
        self._root = cast(FSDPModule, model)
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in self._units:
            # The first gather may move a shard in memory, so it must come before any view is taken.
            unit.unshard()
            unit.reshard()
            if _CAN_SUM:
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_gradient_divide_factor(1.0)
        # FSDP prefetches in the backward pass by itself, but in the forward pass only while the host runs ahead.
        for unit, following in itertools.pairwise(self._units):
            unit.set_modules_to_forward_prefetch([following])
        # The embedding and the head are gathered at the peak of a pass anyway.
        rows = BatchLayout.of(args.config.batch_size, args.config.micro_batch_size, args.world.size).rows
        freed = model.layers[layers_kept_between_passes(args.config, rows) :]
        keeps_all = self._config.keep_gathered is True
        self._kept_between_passes = [unit for unit in self._units if keeps_all or unit not in freed]
        self._parameters = dict(model.named_parameters())
        self._buckets, self._copies_are_stale = _buckets(self._parameters, mesh, replicas), True
        model.register_forward_pre_hook(self._refresh_copies, prepend=True)
        model.register_forward_hook(self._reshard_after_evaluation)
        owned = {name: shard for bucket in self._buckets for name, shard in bucket.owned.items()}
        super().__init__(args, model, {name: owned[name] for name in self._parameters})

    def update(self, loss: Tensor, lr: float) -> Update:
        self._copies_are_stale = True
        return super().update(loss, lr)

    def reload(self) -> None:
        self._copies_are_stale = True

    def _accumulate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        loss = super()._accumulate(micro_batches)
        for bucket in self._buckets:
            terms = {}
            for name in bucket.owned:
                gradient, self._parameters[name].grad = self._parameters[name].grad, None
                if gradient is not None:
                    is_mean = isinstance(gradient, DTensor) and self._divisor > 1
                    terms[name] = _flat(gradient).mul_(self._divisor) if is_mean else _flat(gradient)
            for name, total in bucket.reduce_scatter(terms).items():
                local(self._masters[name]).grad = total
        return loss

    def _pass(self, micro: MicroBatch, is_last: bool) -> Tensor:
        self._root.set_requires_gradient_sync(is_last or self._config.reduce_once is not True)
        for unit in self._kept_between_passes:
            unit.set_reshard_after_backward(is_last, recurse=False)
        return self._backward(self.model, micro)

    def _refresh_copies(self, model: nn.Module, inputs: object) -> None:
        if self._copies_are_stale:
            for bucket in self._buckets:
                bucket.all_gather()
            self._copies_are_stale = False

    def _reshard_after_evaluation(self, model: nn.Module, inputs: object, output: object) -> None:
        """Frees what would stay gathered with no backward pass to follow, and miss the next update."""
        for unit in () if torch.is_grad_enabled() else self._units:
            unit.reshard()


def _groups(args: EngineArgs) -> tuple[DeviceMesh, dist.ProcessGroup | None]:
    """The ranks that share the matrices with this one, and those that hold the same shards, if any do."""
    device, ranks = args.backend.device.type, args.world.size
    size = args.config.engine.shard_size(ranks)
    if size == ranks:
        return init_device_mesh(device, (ranks,)), None
    neighbours = args.world.subgroup([range(first, first + size) for first in range(0, ranks, size)])
    replicas = args.world.subgroup([range(first, ranks, size) for first in range(size)])
    return DeviceMesh.from_group(neighbours, device), replicas


def _sharded_model(args: EngineArgs, mesh: DeviceMesh) -> Decoder:
    # That matters only to code that changes the model's output in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    # The residual stream stays FP32.
    cast_matrices = MixedPrecisionPolicy(DTYPES[args.config.float_precision], torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, reshard: bool, **options: Any) -> None:
        vectors = {weight for weight in module.parameters() if weight.ndim < 2}
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard, ignored_params=vectors, **options)

    def shard_layer(layer: Block) -> None:
        shard(layer, args.config.engine.keep_gathered is not True, mp_policy=cast_matrices)

    model = args.build(shard_layer)
    # The head's backward pass follows at once. A tied head goes with the embedding, whose table is read in FP32.
    if not any(weight.tied_to for weight in model.head.spec.weights.values()):
        shard(model.head, False, mp_policy=cast_matrices)
    shard(model, False)
    return model


def _buckets(
    parameters: dict[str, nn.Parameter], mesh: DeviceMesh, replicas: dist.ProcessGroup | None
) -> list[ReplicaBucket]:
    """One bucket of all vectors, which every rank has, and one of each block's shards."""
    vectors: dict[str, FlatShard] = {}
    blocks: dict[str, dict[str, FlatShard]] = {}
    for name, parameter in parameters.items():
        rows, *rest = shape = tuple(parameter.shape)
        if isinstance(parameter, DTensor):
            # Rows are dealt out as `torch.chunk` does.
            first = min(math.ceil(rows / mesh.size()) * mesh.get_local_rank(), rows)
            shards = blocks.setdefault(split_parameter_name(name)[0], {})
            shards[name] = FlatShard(_flat(parameter), first * math.prod(rest), shape)
        else:
            vectors[name] = FlatShard(_flat(parameter), 0, shape)
    return [ReplicaBucket(vectors, dist.group.WORLD), *(ReplicaBucket(shards, replicas) for shards in blocks.values())]


def _flat(tensor: Tensor) -> Tensor:
    """A view of the elements that this rank has."""
    values = tensor.detach()
    return (values.to_local() if isinstance(values, DTensor) else values).view(-1)


def _require_averaging(args: EngineArgs) -> None:
    """Refuses a library that gets FSDP's mean wrong. gloo sums in torch 2.7."""
    ones = torch.ones(args.world.size * _PROBE_ELEMENTS, device=args.backend.device)
    mean = torch.zeros_like(ones[:_PROBE_ELEMENTS])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.reduce_scatter_tensor(mean, ones, dist.ReduceOp.AVG)
    if any(args.world.gather(bool((mean.round() != 1).any()))):
        raise SharedError(
            f"engine=fsdp needs a newer torch: in {torch.__version__}, {args.backend.process_group} gets an average "
            "wrong.\nUpgrade torch, or use another engine."
        )

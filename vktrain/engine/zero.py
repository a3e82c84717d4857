"""DeepSpeed's ZeRO. It partitions, reduces and gathers; the update of each partition is the one all engines use."""

import logging
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vktrain.data.layout import MicroBatch
from vktrain.distributed.shard import FlatShard, local
from vktrain.engine.base import Engine, EngineArgs, join_group
from vktrain.errors import SharedError
from vktrain.model.decoder import Block
from vktrain.model.families import model_spec
from vktrain.optim.protocol import Update


class _AlreadyApplied(torch.optim.Optimizer):
    """A no-op, so that DeepSpeed's step only hands the masters out to the model, and drops the gradients."""

    def step(self, closure: Any = None) -> Any:
        pass


class ZeroEngine(Engine):
    def __init__(self, args: EngineArgs, stage: int) -> None:
        join_group(args)
        deepspeed, settings = _start_deepspeed(args), _settings(args, stage)

        def shard(layer: Block) -> None:
            if stage == 3:
                layer.recast_in_backward = True
                deepspeed.zero.Init(layer, config_dict_or_path=settings, mem_efficient_linear=False)

        model = args.build(shard)
        self._stage, self._parameters = stage, dict(model.named_parameters())
        optimizer = _AlreadyApplied(self._parameters.values(), {"lr": 0.0})
        self._zero = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        found = (int(self._zero.zero_optimization_stage()), self._zero.dp_world_size)
        if found != (stage, args.world.size):
            raise SharedError(f"engine=zero{stage} was asked for, but DeepSpeed set up stage %d on %d ranks." % found)
        self._holds_gradients = False
        self._device = args.backend.device
        super().__init__(args, model, {name: self._shard(p, args.world.rank) for name, p in self._parameters.items()})

    def update(self, loss: Tensor, lr: float) -> Update:
        update = super().update(loss, lr)
        self._finish_step()
        return update

    def reload(self) -> None:
        if self._stage < 3:
            self._zero.optimizer.update_lp_params()
            return
        self._zero.empty_partition_cache()
        for name, master in self.masters().items():
            assert isinstance(master, FlatShard)
            self._parameters[name].ds_tensor.data[: len(master.values)] = master.values  # type: ignore[attr-defined]

    def _accumulate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        self._finish_step()
        loss = super()._accumulate(micro_batches)
        self._holds_gradients = True
        for name, master in self._masters.items():
            # DeepSpeed averages, and token weights already hold the global divisor.
            local(master).grad = self._gradient(name).mul_(self._world.size)
        return loss

    def _pass(self, micro: MicroBatch, is_last: bool) -> Tensor:
        self._zero.set_gradient_accumulation_boundary(is_last)
        loss = self._backward(self._zero, micro, partial(self._zero.backward, scale_wrt_gas=False))
        if not is_last:
            self._zero.step()
        return loss

    def _finish_step(self) -> None:
        if self._holds_gradients:
            self._zero.step()
            self._holds_gradients = False

    def _shard(self, parameter: Any, rank: int) -> FlatShard:
        if self._stage == 3:
            # Each parameter is cut into equal parts, and the last ones are padded.
            values = self._zero.optimizer.get_local_fp32_param(parameter).detach()
            start = min(rank * len(values), parameter.ds_numel)
            return FlatShard(values[: parameter.ds_numel - start], start, tuple(parameter.ds_shape))
        # All parameters are laid end to end, and that is cut.
        mapping, shape = parameter._hp_mapping, tuple(parameter.shape)
        if mapping is None:
            return FlatShard(torch.empty(0, device=self._device), 0, shape)
        return FlatShard(mapping.get_hp_fragment().detach(), mapping.lp_fragment_address.start, shape)

    def _gradient(self, name: str) -> Tensor:
        parameter: Any = self._parameters[name]
        master = self._masters[name]
        assert isinstance(master, FlatShard)
        if not len(master.values):
            return torch.empty_like(master.values)
        if self._stage == 3:
            return self._zero.optimizer.get_local_fp32_grad_for_param(parameter).view(-1)[: len(master.values)]
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)


def _start_deepspeed(args: EngineArgs) -> Any:
    device = args.backend.device.type
    os.environ.setdefault("DS_ACCELERATOR", device)
    os.environ.setdefault("LOCAL_RANK", str(args.world.local_rank))
    # Meant for DeepSpeed's authors, and printed at every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    if (chosen := deepspeed.get_accelerator().device_name()) != device:
        raise SharedError(f"DeepSpeed would run on {chosen}, and the backend on {device}. Unset DS_ACCELERATOR.")
    if device == "cpu":
        # It would otherwise spend a minute, and need a compiler, to build an op that only inference calls.
        vars(deepspeed.ops).setdefault("__compatible_ops__", {})
    deepspeed.init_distributed(args.backend.process_group, auto_mpi_discovery=False, verbose=False)
    return deepspeed


def _settings(args: EngineArgs, stage: int) -> dict[str, Any]:
    # The default buckets, of 500 million elements, would hold most models whole.
    bucket = model_spec(args.config.model).largest_block
    gathering = {
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
    }
    return {
        # The batch is divided, weighted and clipped by vktrain, so these are neutral.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            # DeepSpeed waits for its stream at the end of a backward pass, before any gradient is read.
            "overlap_comm": True,
            **(gathering if stage == 3 else {}),
        },
    }

"""What the loop and its observers may ask of an engine, and what all engines share.

They differ in where tensors lie and how gradients are summed, and in nothing else.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vktrain.backend import Backend
from vktrain.backend.head import expected_gradient
from vktrain.config.schema import Config
from vktrain.data.layout import MicroBatch
from vktrain.distributed.shard import TensorOrShard, full_tensor, is_sharded, local, shard_like
from vktrain.distributed.world import World
from vktrain.io.lazy import LazyMapping
from vktrain.model.decoder import Block, Decoder
from vktrain.model.memory import quantized_weight_bytes
from vktrain.model.quantized import weights_quantized_once
from vktrain.optim.protocol import Update
from vktrain.optim.registry import OPTIMIZERS


@dataclass(frozen=True)
class EngineArgs:
    """What an engine is made from."""

    config: Config
    backend: Backend
    world: World
    #: Builds the model. The function given sees each layer as it is made, and may shard it before the next.
    build: Callable[[Callable[[Block], None]], Decoder]


class Engine:
    """The model and its optimizer, spread over the ranks.

    Tensors are keyed by parameter name. Gradients carry the loss scale until the update. Under a sharded engine,
    calling `model` and looking up one of the `weights` are collectives.
    """

    def __init__(self, args: EngineArgs, model: Decoder, masters: Mapping[str, TensorOrShard]) -> None:
        self.model, self._world, self._masters = model, args.world, dict(masters)
        self.optimizer = OPTIMIZERS[args.config.optimizer.name].of_run(masters, args.config, args.backend, args.world)
        self._is_sharded = is_sharded(masters)
        self._keeps_quantized_weights = quantized_weight_bytes(args.config, args.world.size) > 0

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Replace the gradients by those of all ranks' micro-batches, and return their loss."""
        for held in self._masters.values():
            local(held).grad = None
        with weights_quantized_once(self.model.quantized_linears if self._keeps_quantized_weights else ()):
            return self._accumulate(micro_batches)

    def update(self, loss: Tensor, lr: float) -> Update:
        """Clip the gradients and apply them."""
        own = self.optimizer.grad_norm()
        # With replicas this adds 0, or NaN if any rank's norm is not finite, so that all skip or halt together.
        grad_norm = (
            self._world.sum_on_device(own.square()).sqrt()
            if self._is_sharded
            else own + self._world.sum_on_device(own * 0)
        )
        return self.optimizer.step(loss, grad_norm, lr)

    def masters(self) -> Mapping[str, TensorOrShard]:
        """This rank's live shard of the FP32 master weights."""
        return {name: shard_like(held, local(held).detach()) for name, held in self._masters.items()}

    def reload(self) -> None:
        """Take up the masters, after something else has written to them. A collective."""

    def weights(self) -> Mapping[str, Tensor]:
        """The full weights, each gathered as it is asked for."""
        masters = self.masters()
        return LazyMapping(masters, lambda name: full_tensor(masters[name], self._world))

    def gradients(self) -> Mapping[str, TensorOrShard]:
        """This rank's live shard of the gradients' sum over ranks."""

        def gradient(values: Tensor) -> Tensor:
            return torch.zeros_like(values) if values.grad is None else values.grad

        return {name: shard_like(held, gradient(local(held))) for name, held in self._masters.items()}

    @contextmanager
    def watch_own_gradients(self, watcher: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Show `watcher` the gradient of each of this rank's backward passes, before any reduction.

        It has the dtype in which the engine holds the weight, which may have 16 bits.
        """
        unhooked = set(self._masters)

        # The parameters that get gradients may exist only while their block runs.
        def hook_parameters(prefix: str, block: nn.Module, inputs: object) -> None:
            for name, parameter in block.named_parameters(prefix):
                if name in unhooked:
                    unhooked.remove(name)
                    hooks.enter_context(parameter.register_hook(partial(watcher, name)))

        with ExitStack() as hooks:
            for prefix, block in self.model.blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(hook_parameters, prefix)))
            yield

    def _accumulate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Leaves the sum over all ranks' passes in the masters' `grad`, and returns the loss."""
        losses = [self._pass(micro, is_last=micro is micro_batches[-1]) for micro in micro_batches]
        return self._world.sum_on_device(torch.stack(losses).sum())

    def _pass(self, micro: MicroBatch, is_last: bool) -> Tensor:
        return self._backward(self.model, micro)

    def _backward(
        self, model: nn.Module, micro: MicroBatch, backward: Callable[[Tensor], object] = Tensor.backward
    ) -> Tensor:
        gradient_BT = micro.weights_BT * -self.optimizer.loss_scale
        with expected_gradient(gradient_BT):
            logprobs_BT = model(micro.ids_BT, micro.targets_BT, *[-gradient_BT] if self.model.routers else [])
        # Autograd arrives at the same values, but the head knows them only as this tensor.
        logprobs_BT.register_hook(lambda _: gradient_BT)
        loss = -(logprobs_BT * micro.weights_BT).sum()
        backward(loss * self.optimizer.loss_scale)
        return loss.detach()


def join_group(args: EngineArgs) -> None:
    """Makes sure of a process group, which sharding libraries need even on one rank."""
    if not dist.is_initialized():
        dist.init_process_group(args.backend.process_group, store=dist.HashStore(), rank=0, world_size=1)

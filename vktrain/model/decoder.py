"""A model spec as `nn.Module`s, which own the parameters and give engines and hooks their boundaries."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from vktrain.backend.quantization import Recipe
from vktrain.config.schema import ModelConfig
from vktrain.model.families import model_spec
from vktrain.model.quantized import Compiler, QuantizedLinear
from vktrain.model.routing import Router
from vktrain.model.spec import BlockFunction, BlockSpec, ComputeContext, Weights, split_parameter_name


class Block(nn.Module):
    """A block function with its weights. Hooks on the module stay outside the compiled code."""

    def __init__(self, spec: BlockSpec, ctx: ComputeContext, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.spec, self.ctx = spec, replace(ctx, router=Router()) if spec.is_routed else ctx
        #: What runs with gradients on: the spec's function, or a compiled form of it.
        self.training_function = spec.function
        #: What the backward pass is left with: only the inputs, or all but the weights.
        self.activation_checkpointing = self.recast_in_backward = False
        #: Wraps the function for one micro-batch under activation checkpointing, and so sees both of its passes.
        self.watch_passes: Callable[[BlockFunction], BlockFunction] | None = None
        #: Its quantized linears, by weight. With gradients off, it uses the weights as they are.
        self.linears: dict[str, QuantizedLinear] = {}
        for name, weight in weights.items():
            self.register_parameter(name, weight)

    def quantize(self, recipe: Recipe, compiler: Compiler | None = None) -> None:
        """Makes its linears train in this recipe."""
        self.linears = {key: QuantizedLinear(key, recipe, lambda: self.ctx.ops, compiler) for key in self.spec.linears}

    @property
    def is_compiled(self) -> bool:
        return self.training_function is not self.spec.function

    def forward(self, *inputs: Tensor | None) -> Tensor:
        weights = dict[str, Tensor](self.named_parameters())
        if not torch.is_grad_enabled():
            # Evaluation is too brief to repay a second compilation.
            return self.spec.function(self.ctx, weights, *inputs)
        if (self.activation_checkpointing or self.recast_in_backward) and _saving_drops_hooks():
            weights = {name: weight.view_as(weight) for name, weight in weights.items()}
        ctx = replace(self.ctx, linears=self.linears) if self.linears else self.ctx
        arguments: tuple[Any, ...] = (ctx, weights, *inputs)
        if self.activation_checkpointing:
            function = _casting_first(self.training_function) if self.recast_in_backward else self.training_function
            function = self.watch_passes(function) if self.watch_passes else function
            # Compiled code has run to its end before it can be stopped, so letting it return costs nothing.
            with set_checkpoint_early_stop(not (self.watch_passes and self.is_compiled)):
                return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        if self.recast_in_backward:
            return _call_without_saving_weights(self.training_function, *arguments)
        return self.training_function(*arguments)


class Decoder(nn.Module):
    """The whole model. `on_block` sees each block as it is made, before the next one's weights are read."""

    def __init__(
        self,
        ctx: ComputeContext,
        seq_len: int,
        weights: Weights,
        device: torch.device,
        on_block: Callable[[Block], None] = lambda block: None,
    ) -> None:
        super().__init__()
        self.spec, self.ctx = model_spec(ctx.config), ctx
        self.blocks: dict[str, Block] = {}
        for name, block in self.spec.blocks.items():
            own = {key: self._parameter(block, key, weights, device) for key in block.weights}
            self.blocks[name] = Block(block, ctx, own)
            on_block(self.blocks[name])
        self.embedding, *layers, head = self.blocks.values()
        self.layers = nn.ModuleList(layers)
        self.head = head
        for name, table in self.spec.tables(seq_len).items():
            self.register_buffer(name, table.to(device), persistent=False)

    @property
    def quantized_linears(self) -> list[QuantizedLinear]:
        return [linear for block in self.blocks.values() for linear in block.linears.values()]

    @property
    def routers(self) -> dict[str, Router]:
        """By layer, the routers of a mixture of experts."""
        return {name: block.ctx.router for name, block in self.blocks.items() if block.ctx.router}

    def forward(self, ids_BT: Tensor, targets_BT: Tensor | None = None, weights_BT: Tensor | None = None) -> Tensor:
        """Each target's log-probability, or the logits if there are no targets. `weights_BT` are `token_weights`."""
        tables = {name: table[: ids_BT.shape[1]] for name, table in self.named_buffers(recurse=False)}
        x, side_inputs = ids_BT, tables | token_inputs(self.ctx.config, ids_BT, targets_BT)
        side_inputs |= {} if weights_BT is None else {"token_weights": weights_BT}
        for block in self.blocks.values():
            x = block(*block.spec.bind(x, side_inputs).values())
        return x

    def _parameter(self, block: BlockSpec, key: str, weights: Weights, device: torch.device) -> nn.Parameter:
        if tied_to := block.weights[key].tied_to:
            owner, key = split_parameter_name(tied_to)
            return self.blocks[owner].get_parameter(key)
        return nn.Parameter(weights[block.parameter(key)].to(device))


def token_inputs(config: ModelConfig, ids_BT: Tensor, targets_BT: Tensor | None = None) -> dict[str, Tensor]:
    """The side inputs that depend on the batch: `targets`, and `segments` if documents are masked.

    The token that ends a document belongs to it. Positions run on across documents, since RoPE is relative.
    """
    inputs = {} if targets_BT is None else {"targets": targets_BT}
    if config.mask_documents and config.end_of_document is not None:
        ends_BT = ids_BT.eq(config.end_of_document).long()
        inputs["segments"] = ends_BT.cumsum(1) - ends_BT
    return inputs


@functools.cache
def _saving_drops_hooks() -> bool:
    """Whether a weight loses its hooks, and so the shadow its gradient, once Python has unpacked it, as in torch 2.7.

    A view of the weight is saved in its place then.
    """
    weight, gradients = torch.ones(1, requires_grad=True), list[Tensor]()
    weight.register_hook(gradients.append)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        square = weight * weight
    square.grad_fn._saved_self  # type: ignore[union-attr]  # noqa: B018
    square.backward()
    return not gradients


def _cast_matrices(ctx: ComputeContext, weights: Weights) -> dict[str, Tensor]:
    return {name: weight.to(ctx.dtype) for name, weight in weights.items() if weight.ndim > 1}


def _casting_first(function: BlockFunction) -> BlockFunction:
    """The function, with its casts where `_call_without_saving_weights` has them.

    That fixes the order in which gradients arrive. ZeRO fills its buckets so, and the place in a bucket decides the
    order in which ranks are summed.
    """
    return lambda ctx, weights, *inputs: function(ctx, {**weights, **_cast_matrices(ctx, weights)}, *inputs)


def _call_without_saving_weights(
    function: BlockFunction, ctx: ComputeContext, weights: Weights, *inputs: Any
) -> Tensor:
    """Calls a block so that the backward pass casts its matrices again, once the engine has gathered them.

    Otherwise every layer's 16-bit copy would stay on every device from its forward pass to its backward.
    """
    cast = _cast_matrices(ctx, weights)
    names = {matrix.untyped_storage()._cdata: (name, matrix.storage_offset()) for name, matrix in cast.items()}

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if (found := names.get(saved.untyped_storage()._cdata)) is None or saved.dtype != ctx.dtype:
            return saved.detach().detach
        name, shape, strides, offset = found[0], saved.shape, saved.stride(), saved.storage_offset() - found[1]

        def again() -> Tensor:
            matrix = weights[name].detach().to(ctx.dtype)
            return matrix.as_strided(shape, strides, matrix.storage_offset() + offset)

        return again

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        return function(ctx, {**weights, **cast}, *inputs)

"""The model spec: all that the rest of vktrain knows about an architecture.

A model is a chain of blocks: an embedding, layers, and a head. A block is a pure function of its weights, the
result of the block before it, and side inputs, which are position tables, document segments and targets. A block
with a loss of its own also gets `token_weights`, each token's factor in the scaled loss, and adds that loss's gradient.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from vktrain.backend.head import Compiler, with_compiled_softmax
from vktrain.backend.ops import OP_NAMES, Ops
from vktrain.config.schema import ModelConfig
from vktrain.model.routing import Router

T = TypeVar("T")
Shape = tuple[int, ...]
Weights = Mapping[str, Tensor]
#: Called with a `ComputeContext`, the block's weights, and its arguments by position.
BlockFunction = Callable[..., Tensor]
Role = Literal["embedding", "layer", "head"]
# Over fewer words, the softmax is too little of a step to repay compiling it.
_COMPILED_VOCABULARY = 1024


@dataclass(frozen=True)
class ComputeContext:
    """The ops, config and dtype that a block computes with."""

    ops: Ops
    config: ModelConfig
    dtype: torch.dtype
    #: By the name of a weight, what takes the place of `ops.linear` for it: a quantized linear, or its replay.
    linears: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = field(default_factory=dict)
    router: Router | None = None

    def linear(self, x: Tensor, weights: Weights, key: str) -> Tensor:
        """x @ weights[key].T, for a weight among the block's `linears`."""
        weight = weights[key].to(self.dtype)
        return self.linears[key](x, weight) if key in self.linears else self.ops.linear(x, weight)

    def swiglu_linear(self, gate: Tensor, up: Tensor, weights: Weights, key: str) -> Tensor:
        if key in self.linears:
            return self.linear(self.ops.swiglu(gate, up), weights, key)
        return self.ops._swiglu_linear(gate, up, weights[key].to(self.dtype))


@dataclass(frozen=True)
class WeightSpec:
    """One weight of a block."""

    shape: Shape
    #: The tensors of transformers whose rows it stacks, in order, each with its number of rows.
    hf_rows: Mapping[str, int]
    #: The standard deviation of its initial values. None starts it at 1.
    init_std: float | None = None
    #: The parameter of an earlier block that it is, if it is tied.
    tied_to: str | None = None
    #: The rows of each projection that it fuses, in order. In a stack of matrices, those of one matrix.
    parts: tuple[int, ...] = ()
    #: In a stack of experts, the rows that one token uses.
    active_rows: int | None = None
    #: The one tensor that transformers may store such a stack as, with the experts along its first axis.
    hf_fused: str | None = None

    @property
    def active_size(self) -> int:
        """The elements that one token uses."""
        return (self.active_rows or self.shape[0]) * math.prod(self.shape[1:])

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The shapes of the linear maps that lie end to end in it. A vector has none."""
        if len(self.shape) < 2:
            return []
        *stack, rows, columns = self.shape
        return [(count, columns) for count in self.parts or (rows,)] * math.prod(stack)


@dataclass(frozen=True)
class ChannelSum:
    """The sum of W * dW over one weight of a block, for each channel."""

    key: str
    #: The axis whose indices belong to channels: 0 for rows, 1 for columns.
    axis: int = 0
    #: Maps indices to channels, and to -1 those that play no part.
    channels: Callable[[Tensor], Tensor] = lambda indices: indices


@dataclass(frozen=True)
class OutputSum:
    """The sum of y * dy over all tokens, for each channel of a block's result y."""

    block: str


@dataclass(frozen=True)
class Invariant:
    """Two sums that are equal in a correct gradient: scaling one weight up and the other down changes nothing."""

    name: str
    #: The terms that add up to each side.
    left: tuple[ChannelSum | OutputSum, ...]
    right: tuple[ChannelSum, ...]
    #: Whether its gradients are sums that cancel, as those behind a softmax do, so that rounding shows more.
    is_noisy: bool = False


@dataclass(frozen=True)
class BlockSpec:
    """One block of a model: its function, weights and arguments, and the ops that it calls."""

    #: "embedding", "layers.N" or "head". Its parameters are named after it.
    name: str
    role: Role
    #: Blocks of one kind run the same code on the same shapes. A `pass` needs a check of every kind.
    kind: str
    function: BlockFunction
    weights: Mapping[str, WeightSpec]
    #: The names of its arguments after the weights. Capsules store them. The last ones may be optional.
    arguments: tuple[str, ...]
    #: For each op, the sizes at which `verify` samples it: keyword arguments of that op's sample function.
    ops: Mapping[str, list[dict[str, Any]]]
    #: The arguments that are position tables.
    tables: tuple[str, ...] = ()
    #: They may name no tied weight, whose gradient has the terms of another block too.
    invariants: tuple[Invariant, ...] = ()
    #: Its sliding window. A check of no more tokens than this would not see it.
    window: int | None = None
    #: The weights that it passes to `ComputeContext.linear`, once each. A recipe such as FP8 quantizes those.
    linears: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """The number of elements in its weights, tied ones included."""
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def multiplied_size(self) -> int:
        """The elements of its matrices that one token is multiplied by."""
        return sum(weight.active_size for weight in self.weights.values() if len(weight.shape) == 2)

    @property
    def is_routed(self) -> bool:
        """Whether it uses `ComputeContext.router`."""
        return "top_k" in self.ops

    def parameter(self, key: str) -> str:
        """The name of the parameter that the weight `key` reads."""
        return self.weights[key].tied_to or f"{self.name}.{key}"

    def select(self, parameters: Mapping[str, T]) -> dict[str, T]:
        """This block's weights, out of the model's parameters."""
        return {key: parameters[self.parameter(key)] for key in self.weights}

    def bind(self, x: Tensor, side_inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This block's arguments, by name and in order. `x` is the previous block's result, or the token ids."""
        first, *rest = self.arguments
        if "token_weights" in rest and "token_weights" not in side_inputs:
            side_inputs = {**side_inputs, "token_weights": x.new_zeros(x.shape[:2])}
        return {first: x} | {name: side_inputs[name] for name in rest if name in side_inputs}


class ModelSpec(ABC):
    """An architecture at the sizes of one config. Each family subclasses it, and is listed in families.py."""

    #: Its name for people, and its `model_type` and architecture in transformers.
    family: str
    model_type: str
    architecture: str

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.blocks = {block.name: block for block in self.make_blocks()}
        self.embedding, *self.layers, self.head = self.blocks.values()

    @staticmethod
    @abstractmethod
    def describes(config: ModelConfig) -> bool:
        """Whether a model with this config belongs to the family."""

    @abstractmethod
    def make_blocks(self) -> list[BlockSpec]:
        """The embedding, the layers and the head, in order."""

    @abstractmethod
    def tables(self, length: int) -> dict[str, Tensor]:
        """The position tables that the model trains with: FP32 on the host, a row for each position."""

    @abstractmethod
    def reference_tables(self, length: int) -> dict[str, Tensor]:
        """The position tables in FP64, written a second time so that the reference inherits no fault of `tables`."""

    @abstractmethod
    def flops_per_token(self, seq_len: int) -> float:
        """The matmul FLOPs of a forward and a backward pass."""

    @abstractmethod
    def saved_bytes(self, block: BlockSpec, itemsize: int) -> int:
        """The bytes per token that the block's eager ops save for the backward pass, logits aside."""

    def bytes_spared_by_compiling(self, layer: BlockSpec, itemsize: int) -> int:
        """Those of the `saved_bytes` that a compiled layer computes again in its backward pass, as far as is known."""
        return 0

    @abstractmethod
    def reference_elements(self, seq_len: int) -> tuple[int, int]:
        """The elements per token that a layer on the reference ops saves, and that it works on at once."""

    @classmethod
    @abstractmethod
    def from_hf_config(cls, content: Mapping[str, Any]) -> tuple[ModelConfig, int]:
        """The model that a `config.json` describes, and its longest context."""

    @abstractmethod
    def to_hf_config(self, max_length: int) -> dict[str, Any]:
        """The content of `config.json`."""

    def compiled(self, block: BlockSpec, compiler: Compiler) -> BlockFunction:
        """What a compiled run trains the block with. A compiled embedding's gradient would not repeat."""
        if block.role == "head" and self.config.vocab_size >= _COMPILED_VOCABULARY:
            return with_compiled_softmax(block.function, compiler)
        return compiler(block.function) if block.role == "layer" else block.function

    @cached_property
    def parameters(self) -> dict[str, WeightSpec]:
        """Every parameter by name. A tied one appears once."""
        weights = ((block, key, weight) for block in self.blocks.values() for key, weight in block.weights.items())
        return {block.parameter(key): weight for block, key, weight in weights if not weight.tied_to}

    @cached_property
    def layer_matrices(self) -> dict[str, list[tuple[int, int]]]:
        """The `matrices` of each parameter of the layers that has any."""
        weights = ((layer.parameter(key), weight) for layer in self.layers for key, weight in layer.weights.items())
        return {name: weight.matrices for name, weight in weights if weight.matrices}

    @property
    def parameter_shapes(self) -> dict[str, Shape]:
        return {name: weight.shape for name, weight in self.parameters.items()}

    @cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes.values()))

    @property
    def active_parameter_count(self) -> int:
        """The parameters that one token goes through."""
        return sum(weight.active_size for weight in self.parameters.values())

    @property
    def largest_block(self) -> int:
        """The number of weight elements in the largest block."""
        return max(block.size for block in self.blocks.values())

    @property
    def kinds(self) -> dict[str, BlockSpec]:
        """The first block of each kind."""
        first: dict[str, BlockSpec] = {}
        for block in self.blocks.values():
            first.setdefault(block.kind, block)
        return first

    @property
    def op_names(self) -> list[str]:
        """The ops that its blocks declare."""
        return [op for op in OP_NAMES if any(op in block.ops for block in self.kinds.values())]

    @property
    def hf_tensors(self) -> dict[str, dict[str, Shape]]:
        """For each parameter, the shapes of the tensors of transformers whose rows it stacks, in order."""
        return {
            name: {part: (rows, *weight.shape[1:]) for part, rows in weight.hf_rows.items()}
            for name, weight in self.parameters.items()
        }


def split_parameter_name(name: str) -> tuple[str, str]:
    """A parameter's block or module, and its name there."""
    block, _, key = name.rpartition(".")
    return block, key

"""A linear whose three products are computed in 8 bits.

    y = x W^T        dx = dy W        dW = dy^T x

Each is `scaled_matmul(*quantize(a), *quantize(b))`, with scales that run along its own sum. So every tensor is
quantized twice, both times from the block's dtype. A product is opaque to the compiler of the block, and its two
kernels are compiled apart. So the shadow sees the operands that they really had, in compiled layers too.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from vktrain.backend.formats import DTYPE_NAMES
from vktrain.backend.head import Compiler
from vktrain.backend.ops import Ops
from vktrain.backend.quantization import Numbers, Recipe, Scaling

Result = Literal["out", "dx", "dweight"]

#: For each product, the tensors that are its operands.
OPERANDS: dict[Result, tuple[str, str]] = {"out": ("x", "weight"), "dx": ("dy", "weight"), "dweight": ("dy", "x")}
# A kernel is compiled for each shape of each operand in a layer, which is far more often than torch allows by default.
_MOST_SHAPES = 256


@dataclass(frozen=True)
class Operand:
    """A matrix, and what `quantize` made of it."""

    name: str
    source_MK: Tensor
    numbers: Numbers
    scaling: Scaling
    values_MK: Tensor
    scales: Tensor


@dataclass(frozen=True)
class Product:
    """One product as it was computed: a @ b.T. The rows of `a` are tokens, unless it is the weight's gradient."""

    weight: str
    name: Result
    a: Operand
    b: Operand
    result_MN: Tensor
    is_compiled: bool = False

    def error_in(self, rows: slice) -> Tensor:
        return self.error_of(self.result_MN[rows], rows)

    def error_of(self, result: Tensor, rows: slice = slice(None)) -> Tensor:
        """A result for these rows, minus the FP32 product of the unquantized operands."""
        error = result.float() - self.a.source_MK[rows].float() @ self.b.source_MK.float().T
        # The error of a token's result is kept long, and BF16 holds it far more finely than the result itself.
        return error.bfloat16() if self.result_MN.itemsize == 2 and self.name != "dweight" else error

    @cached_property
    def error(self) -> Tensor:
        return self.error_in(slice(None))


class QuantizedLinear:
    """The linear of one weight of one block. `ops` gives the block's ops as they are now."""

    def __init__(self, weight: str, recipe: Recipe, ops: Callable[[], Ops], compiler: Compiler | None = None) -> None:
        #: Each is shown every product.
        self.watchers: list[Callable[[Product], None]] = []
        #: The weight's quantized forms, by product, while they are being kept.
        self.kept: dict[Result, tuple[Tensor, Tensor]] | None = None
        self._weight, self._recipe, self._ops, self._compiler = weight, recipe, ops, compiler
        # One compiled function serves all layers, and is told by this tensor whose products it is computing.
        self._handle = torch.tensor([number := next(_NUMBERS)], device="cpu")
        _LINEARS[number] = self

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return _ThreeProducts.apply(x, weight, self._handle)

    def product(self, name: Result, a_MK: Tensor, b_NK: Tensor) -> Tensor:
        a, b = (self._operand(name, *pair) for pair in zip(OPERANDS[name], (a_MK, b_NK), strict=True))
        result_MN = self._run(_scaled_matmul, a.values_MK, a.scales, b.values_MK, b.scales, DTYPE_NAMES[a_MK.dtype])
        product = Product(self._weight, name, a, b, result_MN, self._compiler is not None)
        for watcher in self.watchers:
            watcher(product)
        return result_MN

    def _operand(self, product: Result, name: str, source_MK: Tensor) -> Operand:
        numbers = self._recipe.gradient_numbers if name == "dy" else self._recipe.numbers
        kept = self.kept if name == "weight" and self.kept is not None else {}
        if product not in kept:
            kept[product] = self._run(_quantize, source_MK, numbers, self._recipe.scaling)
        return Operand(name, source_MK, numbers, self._recipe.scaling, *kept[product])

    def _run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        if self._compiler is None:
            return kernel(self._ops(), *arguments)
        with torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES):
            return self._compiler(kernel)(self._ops(), *arguments)


@contextmanager
def weights_quantized_once(linears: Iterable[QuantizedLinear]) -> Iterator[None]:
    """Keeps each quantized weight to the end of the body, in which no weight may change."""
    linears = list(linears)
    for linear in linears:
        linear.kept = {}
    try:
        yield
    finally:
        for linear in linears:
            linear.kept = None


@contextmanager
def watching(linears: Iterable[QuantizedLinear], watcher: Callable[[Product], None]) -> Iterator[None]:
    """Shows `watcher` every product of these linears in the body."""
    linears = list(linears)
    for linear in linears:
        linear.watchers.append(watcher)
    try:
        yield
    finally:
        for linear in linears:
            linear.watchers.remove(watcher)


_NUMBERS = itertools.count()
_LINEARS = weakref.WeakValueDictionary[int, QuantizedLinear]()


def _quantize(ops: Ops, *arguments: Any) -> tuple[Tensor, Tensor]:
    return ops.quantize(*arguments)


def _scaled_matmul(ops: Ops, *arguments: Any) -> Tensor:
    return ops.scaled_matmul(*arguments)


def _eager_product(handle: Tensor, name: Any, a_MK: Tensor, b_NK: Tensor) -> Tensor:
    with torch.no_grad():
        return _LINEARS[int(handle)].product(name, a_MK.detach(), b_NK.detach()).contiguous()


_opaque_product = torch.library.custom_op(
    "vktrain::quantized_product",
    _eager_product,
    mutates_args=(),
    schema="(Tensor h, str n, Tensor a, Tensor b) -> Tensor",
)
_opaque_product.register_fake(lambda handle, name, a_MK, b_NK: a_MK.new_empty(len(a_MK), len(b_NK)))


def _product(*arguments: Any) -> Tensor:
    return (_opaque_product if torch.compiler.is_compiling() else _eager_product)(*arguments)


class _ThreeProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_NK: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight_NK, handle)
        return _product(handle, "out", x.flatten(0, -2), weight_NK).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight_NK, handle), dy_TN = ctx.saved_tensors, dy.flatten(0, -2)
        dx_TK = _product(handle, "dx", dy_TN, weight_NK.T)
        return dx_TK.view(x.shape), _product(handle, "dweight", dy_TN.T, x.flatten(0, -2).T), None

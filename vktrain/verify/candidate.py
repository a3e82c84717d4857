"""The code under test. It holds no weights: each call brings its own."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.backend import Backend, Ops
from vktrain.backend.formats import DTYPES
from vktrain.backend.quantization import RECIPES
from vktrain.config.schema import ModelConfig, Precision
from vktrain.errors import VktrainError, describe
from vktrain.model.decoder import Block
from vktrain.model.families import model_spec
from vktrain.model.quantized import Product, watching
from vktrain.model.spec import ComputeContext
from vktrain.numerics.call import HOST, Call, Function, Results, Tensors, replay
from vktrain.numerics.call_site import (
    CallSite,
    ReplayResult,
    block_outputs,
    control_ops,
    direct_ops,
    replay_trusted,
    replaying,
    routing_call,
)
from vktrain.numerics.ops import QUANTIZED_OPS
from vktrain.numerics.products import ProductRecorder
from vktrain.numerics.routing import ROUTER_LOGITS, ROUTING
from vktrain.numerics.short_sums import settled

#: Injects a fault into a block.
FaultHook = Callable[[Block], None]


class KernelError(VktrainError):
    """The code under test raised. That fails a row, and verify goes on."""


@dataclass(frozen=True)
class BlockRun:
    """A block's call with its results. Also what a replay must be given, and the calls that made that."""

    call: Call
    #: Its routing, or the errors of its quantized linears.
    recorded: Tensors
    live_calls: list[tuple[CallSite, Call]]


class Candidate:
    """A backend's ops and the model's blocks on them, with an injected fault if there is one."""

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        model: ModelConfig,
        precision: Precision,
        inject: FaultHook | None = None,
        compiled: bool = False,
        recipe: str | None = None,
    ) -> None:
        self.recipe = recipe
        self.backend, self.model, self.precision, self.compiled = backend, model, precision, compiled
        self._ops, self._inject = ops, inject
        ctx, nothing = ComputeContext(ops, model, DTYPES[precision]), torch.zeros((), device=backend.device)
        self.spec, compile_once = model_spec(model), functools.cache(backend.compile)
        self.blocks: dict[str, Block] = {}
        for name, spec in self.spec.blocks.items():
            weights = {key: nn.Parameter(nothing.expand(weight.shape)) for key, weight in spec.weights.items()}
            self.blocks[name] = block = Block(spec, ctx, weights)
            if compiled:
                block.training_function = self.spec.compiled(spec, compile_once)
            if recipe:
                block.quantize(RECIPES[recipe], compile_once if compiled else None)
            if inject:
                inject(block)
            block.register_forward_hook(lambda ran, arguments, out: block_outputs(ran.spec, out, arguments, ran.ctx))

    def site(self, where: str, op: str | None = None) -> CallSite:
        return CallSite(self.model, self.precision, where, op)

    def ops_in(self, block: str) -> Ops:
        return self.blocks[block].ctx.ops

    def ops_for(self, op: str) -> Ops:
        """The ops of the first block that calls `op`."""
        return next(b.ctx.ops for b in self.blocks.values() if op in (*b.spec.ops, *direct_ops(b.spec, True)))

    @property
    def op_names(self) -> list[str]:
        return [*self.spec.op_names, *QUANTIZED_OPS * bool(self.recipe)]

    def function(self, block: str) -> Function:
        """The block as training runs it."""

        def run(inputs: Tensors) -> Tensors:
            weights = {key: inputs[key] for key in self.spec.blocks[block].weights}
            module = self.blocks[block]
            # A capsule brings its routing, and the errors of its quantized linears.
            module.ctx = replaying(module.ctx, module.spec, inputs)
            return torch.func.functional_call(module, weights, tuple(self.site(block).positional(inputs)))

        return run

    def run(self, function: Function, call: Call, results_on: torch.device = HOST) -> Results:
        with under_test():
            return replay(function, call, self.backend.device, results_on=results_on)

    def watch(self, block: str, run: Callable[[], Results]) -> tuple[Results, list[Product]]:
        """The results of `run`, and the quantized products that the block has computed for them."""
        products: list[Product] = []
        with watching(self.blocks[block].linears.values(), products.append):
            return run(), products

    def run_block(self, block: str, call: Call, results_on: torch.device = HOST) -> BlockRun:
        got, products = self.watch(block, partial(self.run, self.function(block), call, results_on))
        shape, calls = call.inputs[self.spec.blocks[block].arguments[0]].shape[:2], []
        recorder = ProductRecorder(self.site(block), shape, results_on, lambda *one: calls.append(one))
        with self.backend.full_precision():
            for product in products:
                recorder(product)
        recorded = recorder.errors
        if router := self.blocks[block].ctx.router:
            recorded[ROUTING] = router.experts_BTK.to(results_on)
            calls.append(routing_call(self.site(block), got.outputs[ROUTER_LOGITS], recorded[ROUTING]))
        return BlockRun(recorder.completed(replace(call, **vars(got))), recorded, calls)

    def replay_trusted(self, site: CallSite, call: Call) -> ReplayResult:
        with self.backend.full_precision():
            return settled(replay_trusted(site, call, self.backend.formats))

    def trusting(self, *names: str) -> "Candidate":
        """An eager copy, in which the control computes these ops."""
        other = Candidate(self.backend, self._ops, self.model, self.precision, self._inject)
        control = control_ops(self.backend.formats)
        for block in other.blocks.values():
            ops = copy.copy(block.ctx.ops)
            vars(ops).update({op: partial(_on_host, getattr(control, op)) for op in names})
            block.ctx, block.training_function = replace(block.ctx, ops=ops), block.spec.function
        return other

    @property
    def implementation(self) -> str:
        return _name_of(type(self._ops))


def implementation(ops: Ops, op: str) -> str:
    """The class that defines the method, or the function that stands in its place."""
    if op in vars(ops):
        return _name_of(getattr(vars(ops)[op], "func", vars(ops)[op]))
    return _name_of(next(owner for owner in type(ops).__mro__ if op in vars(owner)))


@contextmanager
def under_test() -> Iterator[None]:
    """Turns what the body raises into a `KernelError`, but for too little memory, which says nothing of a kernel."""
    try:
        yield
    except Exception as error:
        message = describe(error).strip()
        if is_out_of_memory(error):
            raise VktrainError(f"out of memory: {message}\n`--dry-run` estimates what verify needs.") from error
        raise KernelError(message.partition("\n")[0]) from error


def is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "out of memory" in str(error) or "allocate memory" in str(error)


def _name_of(code: Any) -> str:
    return f"{code.__module__}.{getattr(code, '__qualname__', type(code).__qualname__)}"


def _on_host(kernel: Callable[..., Tensor], first: Tensor, *rest: Any) -> Tensor:
    """Runs `kernel` on the host, so that it owes nothing to the device."""
    return kernel(first.cpu(), *(a.cpu() if isinstance(a, Tensor) else a for a in rest)).to(first.device)

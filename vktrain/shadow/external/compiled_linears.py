"""Quantized linears in compiled code, whose operands cannot be seen without changing that code.

A compiler drops some roundings, so its values fall otherwise in 8 bits than any rerun's. Such a call earns no `pass`.
But an eager rerun on its inputs shows a faulty kernel that the two share, and an error far beyond the format's.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

from torch import Tensor, nn

from vktrain.numerics.call import Call, Results, Tensors
from vktrain.shadow.external.module_call import ModuleCall
from vktrain.shadow.external.module_replay import ModuleReplay
from vktrain.shadow.external.non_smooth import Choices
from vktrain.shadow.external.product_check import ProductCheck
from vktrain.shadow.external.quantized_linears import ProductWatcher, RunningLinear, plain_linear, reroute
from vktrain.shadow.external.torchao_internals import linear_class

COMPILED = "compiled code hides the operands of its quantized linears"


def rerun_eagerly(site: ModuleCall, call: Call, check: ProductCheck, live: set[int]) -> Results:
    """The results of the call's own code without the compiler. `check` judges its products."""
    running: list[RunningLinear] = []

    def around(where: str, module: nn.Module, x: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        running.append(RunningLinear(where, module, ()))
        try:
            return forward(x)
        finally:
            running.pop()

    def adapt(copy: nn.Module, _: Tensors) -> None:
        for path, module in copy.named_modules(prefix=site.path or ""):
            if linear_class(module):
                reroute(module, partial(around, path or site.op))

    with ExitStack() as hooks:
        ProductWatcher(check, lambda: running[-1] if running else None, nullcontext, Tensor.cpu).watch(hooks)
        # This mode keeps the rerun from the live model and from the other ranks.
        return ModuleReplay(site, call, adapt=adapt).rerun(Choices(live, 0.0), call)


def unquantized(site: ModuleCall, call: Call) -> ModuleReplay:
    """The call with plain linears in the place of the quantized ones."""

    def adapt(copy: nn.Module, _: Tensors) -> None:
        for module in filter(linear_class, copy.modules()):
            reroute(module, lambda linear, x, _: plain_linear(linear, x, x.dtype))

    return ModuleReplay(site, call, adapt=adapt)

"""The quantized linears within a recorded call: their live products, and the plain linears that replays use instead.

Each product is judged as it is computed, since a rerun would not see what is stale. Its error against the unquantized
product is kept. A replay adds that error to a plain linear, and so stays as sharp as it would be in 16 bits.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vktrain.backend.base import fp32_matmuls
from vktrain.model.quantized import Result
from vktrain.numerics.call import HOST, Call, Tensors
from vktrain.numerics.metrics import fingerprint
from vktrain.numerics.quantization import with_errors
from vktrain.shadow.external import internals
from vktrain.shadow.external.interception import intercept
from vktrain.shadow.external.isolation import isolated
from vktrain.shadow.external.module_recorder import ModuleCallRecorder
from vktrain.shadow.external.product_check import Multiplication, ProductCheck, reason_for
from vktrain.shadow.external.pytree import CannotCheckError
from vktrain.shadow.external.torchao_internals import (
    autograd_functions,
    is_quantized,
    linear_class,
    unwrapped,
    weight_by_rows,
)

# The calls of one linear are told apart by this many elements of their inputs.
_SAMPLED = 4096
# In a replay, one of them must be this many times nearer than any other.
_CLEARLY_NEARER = 4
_AROUND = "vktrain_around"
_UNSEEN = "a quantized linear in it was not seen at work, as when compiled code calls it"
_UNMATCHED = "its replay does not call its quantized linears as the live call did"
_NO_BACKWARD = "the backward pass of a quantized linear in it was not seen"
_NOT_REPEATED = "the recomputation of a quantized linear in it cannot be matched with the first pass"

#: Computes a linear, given the module, its input, and its own `forward`.
Around = Callable[[Any, Tensor, Callable[[Tensor], Tensor]], Tensor]


@dataclass(eq=False)
class LinearCall:
    """One call of a quantized linear, with the errors of its result and of dx, on the host."""

    sample: Tensor
    input_print: int
    dtype: torch.dtype
    error: Tensor
    dx_error: Tensor | None = None
    #: The recorded calls that it is part of.
    users: "weakref.WeakSet[LinearErrors]" = field(default_factory=weakref.WeakSet)


class LinearErrors:
    """The errors of the quantized linears within one recorded call. `weights` has the input that holds each one's."""

    def __init__(self, weights: Mapping[nn.Module, str | None], recorder: ModuleCallRecorder) -> None:
        self.weights, self.recorder = weights, recorder
        #: By the name of the weight: the calls, and the error of its gradient, as far as that is kept.
        self.calls: dict[str | None, list[LinearCall]] = defaultdict(list)
        self.gradient_errors: Tensors = {}
        #: Why the call cannot be replayed, and why a difference from its replay need not be a fault.
        self.gap = "the weight of a quantized linear in it is no plain parameter" if None in weights.values() else None
        self.doubt: str | None = None

    def taken_out(self, call: Call) -> Call:
        """The recorded call without the errors in its weights' gradients."""
        if self.gap:
            raise CannotCheckError(self.gap)
        errors = {name: error for name, error in self.gradient_errors.items() if name in call.gradients}
        exact = {name: (call.gradients[name] - error).to(call.gradients[name].dtype) for name, error in errors.items()}
        return replace(call, gradients=call.gradients | exact)

    def substitute(self, copy: nn.Module, tensors: Tensors, is_own_code: bool) -> None:
        """Turns the linears of a copy that have these weights into plain ones, which add the errors."""
        names, found = {id(tensors[name]): name for name in self.weights.values() if name}, set()
        for module in copy.modules():
            name = names.get(id(dict(module.named_parameters(recurse=False)).get("weight")))
            if name and isinstance(module, nn.Linear) and (linear_class(module) or not is_own_code):
                reroute(module, partial(self._plain_linear, name))
                found.add(name)
        if self.calls.keys() - found:
            raise CannotCheckError("the reference has no torch.nn.Linear in the place of a quantized linear")

    def _plain_linear(self, name: str, module: nn.Linear, x: Tensor, _: object) -> Tensor:
        if name not in self.calls:
            raise CannotCheckError(_UNSEEN)
        with internals.without_modes():
            call = self._nearest(self.calls[name], x)
        if call is None:
            return plain_linear(module, x, self.calls[name][0].dtype)
        out = plain_linear(module, x, call.dtype, call)
        if out.requires_grad and call.dx_error is None:
            out.register_hook(lambda _: setattr(self, "doubt", self.doubt or _NO_BACKWARD))
        return out

    def _nearest(self, calls: Sequence[LinearCall], x: Tensor) -> LinearCall | None:
        """The live call that had this input, but for rounding. An order would not survive a recomputation."""
        alike, sample = [call for call in calls if call.error.shape[:-1] == x.shape[:-1]], _sample_of(x)
        distances = sorted((float((call.sample - sample).norm()), at) for at, call in enumerate(alike))
        if not alike or (len(alike) > 1 and not _CLEARLY_NEARER * distances[0][0] < distances[1][0]):
            self.doubt = self.doubt or _UNMATCHED
        return alike[distances[0][1]] if alike else None


@dataclass(frozen=True)
class RunningLinear:
    """The quantized linear whose `forward` is running, and the recorded calls around it."""

    where: str
    module: nn.Module
    users: Sequence[LinearErrors]
    #: Whether this is activation checkpointing's second pass.
    is_recomputed: bool = False


class ProductWatcher:
    """Has `check` judge the products of each linear that `running` gives, and hands their errors to its users.

    Its own work runs within `timer`. `keep` copies an error to the host, or raises if there is no room.
    """

    def __init__(
        self,
        check: ProductCheck,
        running: Callable[[], RunningLinear | None],
        timer: Callable[[], AbstractContextManager[object]],
        keep: Callable[[Tensor], Tensor],
    ) -> None:
        self._check, self._running, self._timer, self._keep = check, running, timer, keep
        self._earlier: dict[nn.Module, weakref.WeakSet[LinearCall]] = defaultdict(weakref.WeakSet)
        # The attribute by which an autograd node leads to its call. It keeps nothing alive, as the loss may outlast us.
        self._tag = f"vktrain_call_{id(self)}"

    def watch(self, hooks: ExitStack) -> None:
        for function in autograd_functions():
            hooks.enter_context(intercept(function, "forward", self._around_forward))
            hooks.enter_context(intercept(function, "backward", self._around_backward))

    def _around_forward(self, forward: Callable[..., Tensor], ctx: Any, *arguments: Any) -> Tensor:
        linear = self._running()
        if not linear or (linear.is_recomputed and not (linear.users or self._earlier[linear.module])):
            return forward(*arguments)
        with _Multiplications() as seen:
            out = forward(*arguments)
        with self._guarded(linear.where, linear.users, out.device):
            x = _plain(arguments[0])
            input_print = int(fingerprint(x))
            call = self._first_pass_of(linear, input_print) if linear.is_recomputed else None
            if call is None and (linear.users or not linear.is_recomputed):
                (made,) = seen.made
                error = self._judge(linear, "out", x.reshape(-1, x.shape[-1]), arguments[1], made)
                if linear.users:
                    call = LinearCall(_sample_of(x), input_print, out.dtype, self._kept(error(), made).view(out.shape))
                    self._earlier[linear.module].add(call)
            if call:
                for user in set(linear.users) - set(call.users):
                    call.users.add(user)
                    user.calls[user.weights[linear.module]].append(call)
            if call or not linear.is_recomputed:
                setattr(ctx, self._tag, (replace(linear, users=()), call and weakref.ref(call)))
        return out

    def _first_pass_of(self, linear: RunningLinear, input_print: int) -> LinearCall | None:
        """The call that a recomputation repeats. After any other input, rounding to 8 bits has fallen otherwise."""
        earlier = list(self._earlier[linear.module])
        same = [call for call in earlier if call.input_print == input_print]
        if len(same) == 1:
            return same[0]
        for user in (user for call in same or earlier for user in call.users):
            user.doubt = user.doubt or _NOT_REPEATED
        return None

    def _around_backward(self, backward: "partial[Any]", ctx: Any, dy: Tensor) -> Any:
        linear, known = getattr(ctx, self._tag, (None, None))
        if linear is None:
            return backward(dy)
        # Under activation checkpointing, the saved tensors can be read only once.
        saved = _WithSavedTensors(ctx, ctx.saved_tensors)
        with _Multiplications() as seen:
            gradients = backward.func(saved, dy)
        call = known and known()
        users = [user for user in call.users if user.recorder.is_listening] if call else []
        with self._guarded(linear.where, users, dy.device):
            x, weight = _plain(saved.saved_tensors[0]), saved.saved_tensors[1]
            x_TK, dy_TN = (t.reshape(-1, t.shape[-1]) for t in (x, _plain(dy)))
            of_dx, of_dweight = seen.made
            dx_error = self._judge(linear, "dx", dy_TN, weight, of_dx)
            dweight_error = functools.cache(self._judge(linear, "dweight", dy_TN.T, x_TK.T, of_dweight))
            if call and users:
                term = self._kept(dx_error(), of_dx).view(x.shape)
                call.dx_error = term if call.dx_error is None else call.dx_error.float() + term
            for user in users if is_quantized(of_dweight.a_MK) else ():
                if (name := user.weights[linear.module]) in user.recorder.call.differentiable:
                    term = self._keep(user.recorder.call.part(name, dweight_error()))
                    user.gradient_errors[name] = term + user.gradient_errors.get(name, 0)
        return gradients

    def _judge(
        self, linear: RunningLinear, name: Result, a_MK: Tensor, b: Tensor, made: Multiplication
    ) -> Callable[[], Tensor]:
        """Judges a product, and returns what computes its error. An unquantized one is left to the replays."""
        result_MN = made.result_MN.detach()
        if not is_quantized(made.a_MK):
            return partial(torch.zeros_like, result_MN)
        b_NK = b if name == "dweight" else weight_by_rows(linear.module, _plain(unwrapped(b)))
        b_NK = b_NK.T if name == "dx" else b_NK
        sources = a_MK, None if is_quantized(b) else b_NK
        self._check.judge(linear.where, linear.module, name, sources, replace(made, result_MN=result_MN))
        return fp32_matmuls()(lambda: result_MN.float() - a_MK.float() @ b_NK.float().T)

    def _kept(self, error: Tensor, made: Multiplication) -> Tensor:
        # BF16 holds the error far more finely than it holds the result itself.
        return self._keep((error.bfloat16() if made.result_MN.dtype == torch.bfloat16 else error).contiguous())

    @contextmanager
    def _guarded(self, where: str, users: Sequence[LinearErrors], device: torch.device) -> Iterator[None]:
        """Keeps the body from the loop's modes, and turns an error into a gap for every call that needs its results."""
        try:
            with self._timer(), isolated(), torch.no_grad(), torch.autocast(device.type, enabled=False):
                yield
        except Exception as error:
            self._check.unjudged[f"the scaled matmul of {where}"] = reason_for(error)
            for user in users:
                user.gap = user.gap or reason_for(error)


def plain_linear(module: nn.Linear, x: Tensor, dtype: torch.dtype, call: LinearCall | None = None) -> Tensor:
    """The unquantized linear, with the errors of `call`. A control rounds what autocast to `dtype` would."""
    errors = (call.error, call.dx_error) if call else (torch.zeros(()), None)
    with torch.autocast(x.device.type, enabled=False):
        out = with_errors(*errors, x.to(dtype), module.weight.to(dtype))
        return out if module.bias is None else out + module.bias.to(out.dtype)


def reroute(linear: nn.Module, around: Around) -> None:
    """Sends the calls of a copied linear through `around`. What a subclass adds to its `forward` stays."""
    kind: Any = type(linear)
    linear.__class__ = _rerouted(kind, linear_class(linear) or nn.Linear)
    vars(linear)[_AROUND] = around


@functools.cache
def _rerouted(kind: type, base: Any) -> Any:
    def forward(self: nn.Module, input: Tensor) -> Tensor:
        return vars(self)[_AROUND](self, input, partial(base.forward, self))

    inner = type(base.__name__, (base,), {"forward": forward})
    return inner if kind is base else type(kind.__name__, (kind, inner), {})


class _Multiplications(TorchFunctionMode):
    """Notes the calls of `torch.mm`. It runs above autocast and the tensors' subclasses, and changes neither."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Multiplication] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) == "mm" and len(args) == 2:
            self.made.append(Multiplication(args[0], args[1], result))
        return result


class _WithSavedTensors:
    """An autograd context whose saved tensors have been read already."""

    def __init__(self, ctx: Any, saved_tensors: tuple[Tensor, ...]) -> None:
        self._ctx, self.saved_tensors = ctx, saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise CannotCheckError(f"its quantized products are of a {type(tensor).__name__}")
    return tensor.detach()


def _sample_of(x: Tensor) -> Tensor:
    return x.detach().flatten()[:: x.numel() // _SAMPLED | 1].to(HOST, torch.float32, copy=True)

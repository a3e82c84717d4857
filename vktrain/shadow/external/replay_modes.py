"""Runs the user's code as the reference or the control, and keeps it from touching the live run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vktrain.backend.base import fp32_matmuls
from vktrain.shadow.external import internals, tf32
from vktrain.shadow.external.anchor import HostAnchor, is_by_row
from vktrain.shadow.external.attention import decomposed, with_decomposed_attention
from vktrain.shadow.external.collectives import UNRECORDED, Answers
from vktrain.shadow.external.memory import too_large
from vktrain.shadow.external.module_call import ModuleCall
from vktrain.shadow.external.non_smooth import NON_SMOOTH_OPS, Choices
from vktrain.shadow.external.pytree import CannotCheckError
from vktrain.shadow.external.torchao_internals import is_torchaos

aten = torch.ops.aten
_LOW_PRECISION = (torch.bfloat16, torch.float16)
_EXACT = {aten.clone, aten.copy_, aten.empty, aten.zeros}
_SCALED_MATMULS = ("_scaled_mm", "_scaled_grouped_mm")
Perturb = Callable[[Any, Sequence[Any], torch.dtype | None], list[Any]]


@dataclass(frozen=True)
class ReplayBounds:
    """What a replay must keep to."""

    #: The ids of the live model's tensors, which it must not use.
    live: set[int]
    #: The bytes that it may save on the host for its backward pass.
    host_bytes: float = math.inf


class ReplayMode(internals.DispatchMode):
    """Sets each op's precision in one replay, forward and backward, and refuses ops that cannot be replayed.

    With `high_dtype`, everything is computed in that dtype, whatever the code casts to: the reference. Without it,
    tensors have the dtypes that the code gives them, and products accumulate in FP32: the control. `perturb` changes
    the inputs of non-smooth ops. The control computes in TF32 the kinds of product that the live `call` was allowed to.
    """

    def __init__(
        self,
        call: ModuleCall,
        device: torch.device,
        high_dtype: torch.dtype | None,
        bounds: ReplayBounds,
        anchor: HostAnchor | None = None,
        perturb: Perturb | None = None,
        choices: Choices | None = None,
    ) -> None:
        super().__init__()
        self.device, self.high_dtype, self.answers = device, high_dtype, Answers(call.exchanges)
        self.used_tf32: set[str] = set()
        self.has_non_smooth_ops = self._has_rounded = False
        #: Roughly the work of its products.
        self.flops = 0.0
        self._low_dtype: torch.dtype | None = None
        self._call, self._bounds, self._anchor, self._perturb, self._saved = call, bounds, anchor, perturb, 0
        self._choices = choices
        self._in_tf32 = frozenset() if high_dtype else call.tf32
        # Only the control of a call that ran on the host should follow the host's own flags.
        in_fp64 = device.type == "cpu" and tf32.host_may_round() and (high_dtype is not None or call.device != device)
        self._accumulator = torch.float64 if in_fp64 else torch.float32

    @contextmanager
    def running(self) -> Iterator[None]:
        call, is_on_host = self._call, self.device.type == "cpu"
        with (
            call.draws.replaying(may_draw=self.high_dtype is None and self.device == call.device),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(call.device.type, enabled=False),
            nullcontext() if is_on_host else fp32_matmuls(),
            self.device if call.has_default_device else nullcontext(),
            torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor),
            _FunctionMode(self, call, tf32.MATMULS in self._in_tf32),
            self,
        ):
            yield

    def _save(self, tensor: Tensor) -> Tensor:
        self._saved += tensor.numel() * tensor.element_size() * (self.device.type == "cpu")
        if self._saved > self._bounds.host_bytes:
            raise too_large(self._bounds.host_bytes)
        return tensor.detach()

    @property
    def low_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that the code used, if any. TF32 counts as FP16, whose mantissa it has."""
        return self._low_dtype or (torch.float16 if self.used_tf32 else None)

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = internals.tensors_in((args, kwargs))
        if any(id(tensor) in self._bounds.live for tensor in tensors):
            raise CannotCheckError("its code reaches the live model through a closure or a global, not through self")
        if any(map(internals.is_wrapper, kinds)):
            return NotImplemented
        # Rounding to 8 bits is chaotic, so a replay that quantizes for itself could neither pass nor fail the call.
        if any(map(is_torchaos, kinds)) or func.__name__.startswith(_SCALED_MATMULS):
            raise CannotCheckError("it multiplies quantized tensors, and not in a Float8Linear or an MXFP8Linear")
        if kinds and any(map(internals.is_fake, tensors)):
            return func(*args, **kwargs)
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            return self._collective(func, args)
        if self.high_dtype and kwargs.get("dtype") is not None and kwargs["dtype"].is_floating_point:
            kwargs = kwargs | {"dtype": self.high_dtype}
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._call.draws.run(func, args, kwargs)
        low_dtype = next((tensor.dtype for tensor in tensors if tensor.dtype in _LOW_PRECISION), None)
        self._low_dtype = self._low_dtype or low_dtype
        # A non-smooth op that acts on the call's own input sees the same numbers everywhere.
        if func.overloadpacket in NON_SMOOTH_OPS and self._has_rounded:
            self.has_non_smooth_ops = True
            args = self._perturb(func, args, self.low_dtype) if self._perturb else args
        elif not func.is_view and func.overloadpacket not in _EXACT and func.overloadpacket not in NON_SMOOTH_OPS:
            self._has_rounded = True
        if func is aten.view.dtype and self.high_dtype == torch.float64:
            raise CannotCheckError("it reads the bits of its numbers")
        if func.overloadpacket in tf32.PRODUCTS and not internals.is_mutating(func):
            dtype = low_dtype or tensors[0].dtype
            if dtype in (*_LOW_PRECISION, torch.float32):
                return self._product(func, args, kwargs, dtype)
        if low_dtype and not self.high_dtype and is_by_row(func) and not internals.is_mutating(func):
            return _rounded_once(func, args, kwargs)
        result = self._run(func, args, kwargs)
        return self._choices.follow(func, args, result) if self._choices else result

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._anchor.run(func, args, kwargs) if self._anchor else func(*args, **kwargs)

    def _product(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        kind, operands = tf32.PRODUCTS[func.overloadpacket]
        if dtype == torch.float32 and kind in self._in_tf32:
            self.used_tf32.add(kind)
            args = tf32.truncated(func, args)
        self.flops += 2.0 * args[operands[0]].numel() * args[operands[1]].shape[-1]
        result = self._run(func, internals.map_only(Tensor, lambda t: t.to(self._accumulator), args), kwargs)
        return internals.map_only(Tensor, lambda tensor: tensor.to(dtype), result)

    def _collective(self, func: Any, args: Sequence[Any]) -> Tensor:
        """The other ranks would not answer, or would take it for a part of the training."""
        name = internals.collective_name(func)
        if name is None or not isinstance(args[0], Tensor):
            raise CannotCheckError(UNRECORDED)
        return args[0].clone() if name == "wait" else self.answers.to(name, args[-1], args[0])


def _rounded_once(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A 16-bit op as an honest kernel computes it, in FP32. The control must not share the candidate's kernel."""
    result = func(*args, **kwargs)
    if not isinstance(result, Tensor) or result.dtype not in _LOW_PRECISION:
        return result
    args = internals.map_only(Tensor, lambda t: t.float() if t.dtype in _LOW_PRECISION else t, args)
    return result.copy_(func(*internals.map_only(torch.dtype, lambda _: torch.float32, args), **kwargs))


class _FunctionMode(TorchFunctionMode):
    """Sets autocast, which the code may turn on for itself, and decomposes attention. It runs above autograd."""

    def __init__(self, replay: ReplayMode, call: ModuleCall, decompose_lstm: bool) -> None:
        super().__init__()
        self._replay, self._call, self._decompose_lstm = replay, call, decompose_lstm

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if internals.is_attention(func):
            func = partial(decomposed, self._call.draws)
        elif func is F.multi_head_attention_forward:
            func = with_decomposed_attention(func, self._call.draws)
        elif func is torch.lstm and self._decompose_lstm:
            # oneDNN's fused layer would hide its matmuls.
            func = internals.without_onednn()(func)
        elif func is torch.distributed.all_reduce and not (kwargs or {}).get("async_op"):
            func = self._all_reduce
        live, here = self._call.device.type, self._replay.device.type
        was = torch.is_autocast_enabled(here), torch.get_autocast_dtype(here)
        if self._replay.high_dtype:
            torch.set_autocast_enabled(here, False)
        elif torch.is_autocast_enabled(live):
            torch.set_autocast_enabled(here, True)
            torch.set_autocast_dtype(here, torch.get_autocast_dtype(live))
        try:
            return func(*args, **kwargs or {})
        finally:
            torch.set_autocast_enabled(here, was[0])
            torch.set_autocast_dtype(here, was[1])

    def _all_reduce(self, tensor: Tensor, group: Any = None, **_: Any) -> None:
        with internals.without_dispatch_modes():
            tensor.data.copy_(self._replay.answers.to("all_reduce", group or torch.distributed.group.WORLD, tensor))

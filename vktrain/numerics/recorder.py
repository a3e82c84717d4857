"""Records a live call without changing it: no new autograd node, and no tensor replaced or kept."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from vktrain.backend import Ops
from vktrain.numerics.call import HOST, Call, Tensors, copy_as_laid_out, replay
from vktrain.numerics.call_site import CallSite
from vktrain.numerics.ops import OPS

Timer = Callable[[], AbstractContextManager[object]]
#: Makes what is kept of the tensor of that name, or of its gradient.
Keep = Callable[[str, Tensor], Tensor]


class CallRecorder:
    """Records one call. Make it just before the call, and give it the outputs; the backward pass adds the rest.

    A hook on an input would see the sum over all of that tensor's uses. So gradients are read on the edges
    by which the call's own autograd nodes reach its inputs, which is right for tied weights and residual
    streams too. An output's gradient is read as its node receives it, after any hooks on the tensor.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        timer: Timer = nullcontext,
        keep: Keep = lambda name, tensor: copy_as_laid_out(tensor),
        borrowed: Collection[str] = (),
    ) -> None:
        """Of the `borrowed` inputs only the gradients are kept."""
        self._keep = keep
        self._timer, self._hooks = timer, ExitStack()
        with timer():
            edges = {name: get_gradient_edge(t) for name, t in inputs.items() if t.requires_grad}
            self._inputs = {(edge.node, edge.output_nr): name for name, edge in edges.items()}
            self.call = Call({name: keep(name, t) for name, t in inputs.items() if name not in borrowed}, tuple(edges))

    def returned(self, outputs: Mapping[str, Tensor]) -> None:
        with self._timer():
            nodes = []
            for name, output in outputs.items():
                self.call.outputs[name] = self._keep(name, output)
                # An input that is handed straight back is no part of this call's backward.
                if output.grad_fn is not None and (output.grad_fn, output.output_nr) not in self._inputs:
                    hook = partial(self._output_gradient, name, output.output_nr)
                    self._hooks.enter_context(output.grad_fn.register_prehook(hook))
                    nodes.append(output.grad_fn)
            self._hook_edges(nodes)
            self._inputs = {}

    def close(self) -> Call:
        self._hooks.close()
        return self.call

    def _hook_edges(self, nodes: list[Any]) -> None:
        seen = set(nodes)
        outside = {node for node, _ in self._inputs}
        pending = list(seen)
        while pending:
            node = pending.pop()
            slots = {}
            for slot, (parent, output_nr) in enumerate(node.next_functions):
                if name := self._inputs.get((parent, output_nr)) or self._cast_weight(parent):
                    slots[slot] = name
                elif parent is not None and parent not in seen and parent not in outside:
                    seen.add(parent)
                    pending.append(parent)
            if slots:
                self._hooks.enter_context(node.register_hook(partial(self._input_gradients, slots)))

    def _cast_weight(self, node: Any) -> str | None:
        """The weight that `node` casts. Autocast shares one cast among all calls, so a call's edge ends there."""
        if node is None or node.name() != "ToCopyBackward0" or not hasattr(node.next_functions[0][0], "variable"):
            return None
        return self._inputs.get(node.next_functions[0])

    def _output_gradient(self, name: str, output_nr: int, gradients: tuple[Tensor | None, ...]) -> None:
        self._add(self.call.output_gradients, name, gradients[output_nr])

    def _input_gradients(self, slots: dict[int, str], gradients: tuple[Tensor | None, ...], _: object) -> None:
        for slot, name in slots.items():
            self._add(self.call.gradients, name, gradients[slot])

    def _add(self, totals: Tensors, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            with self._timer():
                term = self._keep(name, gradient if gradient.layout == torch.strided else gradient.to_dense())
                # In FP32, so that the recording adds no rounding of its own.
                totals[name] = totals[name].float() + term if name in totals else term


class _OpRecorder(CallRecorder):
    """Also notices a kernel that writes to its incoming gradient, which other ops may still need."""

    overwrote_gradient = False
    _incoming: Tensor | None = None

    def _output_gradient(self, name: str, output_nr: int, gradients: tuple[Tensor | None, ...]) -> None:
        super()._output_gradient(name, output_nr, gradients)
        self._incoming = gradients[output_nr]

    def _input_gradients(self, slots: dict[int, str], gradients: tuple[Tensor | None, ...], _: object) -> None:
        super()._input_gradients(slots, gradients, _)
        if self._incoming is not None and (before := self.call.output_gradients["out"]).dtype == self._incoming.dtype:
            now = self._incoming.to(before.device)
            self.overwrote_gradient |= bool((before != now).any()) and not before.isnan().any()


def copy_of(ops: Ops) -> Ops:
    """The ops for a rerun, which must not advance state that the live ones keep, such as a history of scales."""
    with suppress(Exception):
        return copy.deepcopy(ops)
    return ops


class RecordingOps(Ops):
    """Records the calls that a block makes to a backend's ops, and gives each to `receive`.

    Copies are kept on `device`. Of calls with the same shapes and strides, the first `most_alike` are recorded.
    """

    def __init__(
        self,
        ops: Ops,
        block: CallSite,
        receive: Callable[[CallSite, Call], None],
        device: torch.device = HOST,
        most_alike: float = math.inf,
    ) -> None:
        #: The block's weights in this run, so that a call can name its own.
        self.weights: Tensors = {}
        #: The calls that wrote to their incoming gradient.
        self.overwrote_gradient: list[CallSite] = []
        self._device, self._most_alike = device, most_alike
        self._alike: Counter[object] = Counter()
        self._block, self._receive = block, receive
        self._open: dict[tuple[str, int], tuple[CallSite, _OpRecorder]] = {}
        self._calls: Counter[str] = Counter()
        self._ops = ops = copy_of(ops)
        for name in ("logits_per_chunk", "vocabulary_multiple", "_masked_attention"):
            setattr(self, name, getattr(ops, name))
        for op, spec in OPS.items():
            kernel = getattr(ops, op)
            if spec.parts and getattr(kernel, "__func__", None) is getattr(Ops, op):
                # The default is made of other ops, and those are recorded too.
                kernel = getattr(super(), op)
            setattr(self, op, partial(self._call, op, kernel))

    def flush(self, is_complete: Callable[[Call], bool] = lambda call: True) -> None:
        """Gives `receive` the calls that are complete. After the backward pass, all are."""
        for key in [key for key, (_, recorder) in self._open.items() if is_complete(recorder.call)]:
            site, recorder = self._open.pop(key)
            self.overwrote_gradient += [site] * recorder.overwrote_gradient
            self._receive(site, recorder.close())

    def _call(self, op: str, kernel: Callable[..., Tensor], *positional: Any) -> Tensor:
        # Kept to the end, the calls of a head in chunks would hold its weight three times for every chunk.
        self.flush(lambda call: set(call.differentiable) <= set(call.gradients))
        arguments = dict(zip(OPS[op].arguments, positional, strict=False))
        constants: dict[str, int | float | str] = {
            name: value for name, value in arguments.items() if isinstance(value, int | float)
        }
        self._calls[op] += 1
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        layout = op, torch.is_grad_enabled(), *((t.shape, t.stride(), t.requires_grad) for t in tensors.values())
        self._alike[layout] += 1
        if self._alike[layout] > self._most_alike:
            return kernel(*positional)
        site = replace(
            self._block, op=op, call=self._calls[op], constants=constants, weight=self._weight_among(tensors)
        )
        self._probe(op, site, tensors)
        recorder = _OpRecorder(tensors, keep=lambda name, tensor: copy_as_laid_out(tensor, self._device))
        output = kernel(*positional)
        recorder.returned({"out": output})
        self._open[op, site.call] = site, recorder
        return output

    def _probe(self, op: str, site: CallSite, tensors: Tensors) -> None:
        """Runs the op's probe, if it has one for this call, and gives it to `receive` as the next call."""
        if (make := OPS[op].probe) and (call := make(tensors, **site.constants)):
            self._calls[op] += 1
            device = next(iter(tensors.values())).device
            got = replay(site.function(self._ops), call, device, results_on=self._device)
            self._receive(replace(site, call=self._calls[op]), replace(call.to(self._device), **vars(got)))

    def _weight_among(self, tensors: Tensors) -> str | None:
        """The name of the block's weight that one of these tensors is, or was cast from."""
        for tensor in tensors.values():
            cast = tensor.grad_fn if tensor.grad_fn and tensor.grad_fn.name() == "ToCopyBackward0" else None
            source = getattr(cast.next_functions[0][0], "variable", None) if cast else tensor
            for name, weight in self.weights.items():
                if weight is source:
                    return name
        return None

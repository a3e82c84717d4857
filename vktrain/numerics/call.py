"""A recorded call, and its replay. Ops, blocks and other people's modules are all checked as these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from vktrain.backend.head import expected_gradient

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Mapping[str, Tensor]]

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Call:
    """Copies of what went into a call and came out of it, laid out in memory as the originals were."""

    inputs: Tensors
    #: The inputs that take a gradient. Weights are inputs too.
    differentiable: tuple[str, ...]
    outputs: Tensors = field(default_factory=dict)
    output_gradients: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    #: For the inputs of whose gradient only a part is kept, the index of that part.
    sampled: dict[str, tuple[slice, ...]] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Call":
        """The call on `device`, with each tensor's strides."""
        groups = (self.inputs, self.outputs, self.output_gradients, self.gradients)
        inputs, *rest = ({name: _moved(t, device) for name, t in group.items()} for group in groups)
        return Call(inputs, self.differentiable, rest[0], rest[1], rest[2], self.sampled)

    def results(self) -> "Results":
        """What the call computed. If gradients came in and an input got none, its gradient was zero."""
        wanted = self.differentiable if self.output_gradients else ()
        zeros = {
            name: torch.zeros_like(self.part(name, self.inputs[name])) for name in wanted if name not in self.gradients
        }
        return Results(self.outputs, self.gradients | zeros)

    def part(self, name: str, gradient: Tensor) -> Tensor:
        """What is kept of an input's gradient."""
        return gradient[self.sampled[name]].contiguous() if name in self.sampled else gradient


@dataclass(frozen=True)
class Results:
    """The outputs of a call, and the gradients of its inputs."""

    outputs: Tensors
    gradients: Tensors

    def to(self, device: torch.device) -> "Results":
        return Results(*({name: t.to(device) for name, t in group.items()} for group in (self.outputs, self.gradients)))


def replay(
    function: Function,
    call: Call,
    device: torch.device = HOST,
    dtype: torch.dtype | None = None,
    results_on: torch.device = HOST,
    trusted: bool = False,
) -> Results:
    """Runs `function` forward and backward on the call's inputs, upcast to `dtype` if one is given.

    Unless it is `trusted`, it gets copies of them, laid out in memory as the originals were.
    """

    def place(tensor: Tensor) -> Tensor:
        if dtype is not None and tensor.is_floating_point():
            return tensor.detach().to(device, dtype, copy=not trusted)
        return tensor.detach().to(device) if trusted else copy_as_laid_out(tensor, device)

    inputs = {name: place(tensor).requires_grad_(name in call.differentiable) for name, tensor in call.inputs.items()}
    parts: Tensors = {}

    def keep_part(name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            parts[name], leaf.grad = call.part(name, leaf.grad.to_dense()) + parts.get(name, 0), None

    upstream = {name: place(gradient) for name, gradient in call.output_gradients.items()}
    # As in training, so that a head takes the same path.
    with torch.enable_grad(), expected_gradient(upstream.get("out")):
        outputs = dict(function(inputs))
    for name in call.sampled:
        inputs[name].register_post_accumulate_grad_hook(partial(keep_part, name))
    fed = [name for name in call.output_gradients if outputs[name].requires_grad]
    if fed:
        # Reentrant checkpoints refuse `torch.autograd.grad`. Edges, unlike tensors, leave torch's modes on.
        edges = [torch.autograd.graph.get_gradient_edge(outputs[name]) for name in fed]
        torch.autograd.backward(edges, [upstream[name] for name in fed])
    gradients = {}
    for name in call.differentiable if call.output_gradients else ():
        found = parts.get(name, inputs[name].grad)
        found = torch.zeros_like(call.part(name, inputs[name])) if found is None else found.to_dense()
        gradients[name] = found.to(results_on)
    return Results({name: output.detach().to(results_on) for name, output in outputs.items()}, gradients)


def elements_at_once(device: torch.device) -> int:
    """The size of the pieces in which large tensors are worked on: for a CPU's memory, or to keep a device busy."""
    return 1 << (22 if device.type == "cpu" else 26)


def row_checksums(rows: Tensor) -> Tensor:
    """The 64-bit sum of each row's bits, made on its device."""
    bits = rows.contiguous().view(torch.int32 if rows.itemsize == 4 else torch.int16)
    step = max(1, elements_at_once(bits.device) // bits.shape[1])
    return torch.cat([part.sum(1) for part in bits.split(step)])


def reference_dtype(candidate: torch.dtype, device: torch.device = HOST) -> torch.dtype:
    """The reference's dtype: FP64 for an FP32 candidate, but only on the host, since some devices fake FP64."""
    return torch.float64 if candidate.itemsize >= 4 and device.type == "cpu" else torch.float32


def copy_as_laid_out(tensor: Tensor, device: torch.device = HOST) -> Tensor:
    """A copy with the same strides and offset, since some kernels are wrong only for some layouts."""
    return lay_out(tensor.detach(), tensor.stride(), int(tensor.storage_offset()), device)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    # A slice spans far more memory than it holds.
    is_sparse = tensor.untyped_storage().nbytes() > 8 * tensor.numel() * tensor.itemsize
    return tensor.contiguous().to(device) if is_sparse else copy_as_laid_out(tensor, device)


def lay_out(values: Tensor, strides: Sequence[int], offset: int, device: torch.device = HOST) -> Tensor:
    # Only the offset's alignment can matter, and a view deep into a large buffer should not copy the buffer.
    offset = offset and (offset % 4096 or 4096)
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    dense = offset == 0 and span == values.numel() and 0 not in strides
    storage = (torch.empty if dense else torch.zeros)(offset + max(span, 0), dtype=values.dtype, device=device)
    copy = storage.as_strided(values.shape, strides, offset)
    # A broadcast dimension has one element in memory.
    unique = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    copy[unique].copy_(values[unique])
    return copy

"""The head: each target's log-probability, and its gradients, without all the logits in memory.

    logits = x W^T        dlogits = dy (onehot - softmax)        dx = dlogits W        dW = dlogits^T x

The logits are made a chunk of rows at a time, and none is kept. A backward pass would have to make them again, which
is a fourth matmul. But the loss is a weighted sum, so dy is known beforehand. Told of it by `expected_gradient`, the
forward pass takes each chunk's gradients while it has the logits. The bits are the same either way.

Shapes: N tokens, R the tokens of a chunk, C width, V vocabulary, P vocabulary with padding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_EXPECTED: ContextVar[Tensor | None] = ContextVar("expected_gradient", default=None)
_COMPILER: ContextVar[Compiler | None] = ContextVar("softmax_compiler", default=None)
# The 16-bit logits that an eager softmax has in FP32 at once.
_UPCAST_ON_HOST, _UPCAST_ON_DEVICE = 1 << 21, 1 << 25


class HeadOps(Protocol):
    """What the head needs of `Ops`."""

    logits_per_chunk: int
    vocabulary_multiple: int

    def linear(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def token_logprobs(self, logits: Tensor, targets: Tensor) -> Tensor: ...


@contextmanager
def expected_gradient(gradient: Tensor | None) -> Iterator[None]:
    """Tells a head in the body which gradient its result will get. Unless it gets this very tensor, it starts over."""
    token = _EXPECTED.set(gradient)
    try:
        yield
    finally:
        _EXPECTED.reset(token)


def with_compiled_softmax(head: Callable[..., Tensor], compiler: Compiler) -> Callable[..., Tensor]:
    """The block `head`, with the default `token_logprobs` compiled. The rest of its work is matmuls."""

    def compiled(*arguments: Any) -> Tensor:
        context = copy_context()
        context.run(_COMPILER.set, compiler)
        return context.run(head, *arguments)

    return compiled


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """The default `token_logprobs`. It keeps only the logits, and makes no FP32 copy of all of them."""
    logits_NV, targets_N = logits.reshape(-1, logits.shape[-1]), targets.flatten()
    if torch.compiler.is_compiling():
        return _cross_entropy_logprobs(logits_NV, targets_N).view(targets.shape)
    kernel: Any = compiler(_cross_entropy_logprobs) if (compiler := _COMPILER.get()) else _EagerLogprobs.apply
    return kernel(logits_NV, targets_N).view(targets.shape)


def head_logprobs(ops: HeadOps, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The default `linear_logprobs`. All of its arithmetic is the backend's two ops, so the shadow sees each call."""
    x_NC, targets_N, words = x.flatten(0, -2), targets.flatten(), len(weight)
    weight_PC = F.pad(weight, (0, 0, 0, padding)) if (padding := -words % ops.vocabulary_multiple) else weight
    if len(_slices(len(x_NC), ops.logits_per_chunk // words)) <= 1:
        return _logprobs_of(ops, ops.linear(x_NC, weight_PC), targets_N, words).view(targets.shape)
    return _ChunkedHead.apply(x_NC, weight_PC, targets, ops, words, torch.is_grad_enabled())


class _ChunkedHead(torch.autograd.Function):
    """No temporary is larger than a chunk, and none outlives its chunk, so each can take the last one's memory."""

    @staticmethod
    def forward(
        ctx: Any, x_NC: Tensor, weight_PC: Tensor, targets: Tensor, ops: HeadOps, words: int, trains: bool
    ) -> Tensor:
        ctx.save_for_backward(x_NC, weight_PC, targets)
        # A device's backward pass runs in another thread. The context also keeps the expected gradient alive.
        ctx.ops, ctx.words, ctx.context, ctx.ready = ops, words, copy_context(), {}
        if trains and (expected := _EXPECTED.get()) is not None and expected.shape == targets.shape:
            logprobs, *gradients = _with_gradients(ops, words, x_NC, weight_PC, targets, expected)
            ctx.ready[_identity(expected)] = gradients
            return logprobs
        x_NC, weight_PC, targets_N = x_NC.detach(), weight_PC.detach(), targets.flatten()
        logprobs = targets.new_empty(targets.shape, dtype=torch.float32)
        for rows in _slices(len(x_NC), ops.logits_per_chunk // words):
            logprobs.view(-1)[rows] = _logprobs_of(ops, ops.linear(x_NC[rows], weight_PC), targets_N[rows], words)
        return logprobs

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # Comparing the values would make the host wait for the device.
        gradients = ctx.ready.pop(_identity(dy), None)
        ctx.ready.clear()
        if gradients is None:
            _, *gradients = ctx.context.run(_with_gradients, ctx.ops, ctx.words, *ctx.saved_tensors, dy)
        return *gradients, None, None, None, None


def _with_gradients(
    ops: HeadOps, words: int, x_NC: Tensor, weight_PC: Tensor, targets: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, dx and dW, by three matmuls."""
    x_NC, weight_PC, targets_N, dy_N = x_NC.detach(), weight_PC.detach(), targets.flatten(), dy.flatten()
    logprobs, dx_NC = targets.new_empty(targets.shape, dtype=torch.float32), torch.empty_like(x_NC)
    # Summed in 16 bits, the weight's gradient would get worse with every chunk.
    dweight_PC = torch.zeros_like(weight_PC, dtype=torch.promote_types(weight_PC.dtype, torch.float32))
    words_at_once = max(1, ops.logits_per_chunk // x_NC.shape[1] // ops.vocabulary_multiple) * ops.vocabulary_multiple
    for rows in _slices(len(x_NC), ops.logits_per_chunk // words):
        with torch.enable_grad():
            x_RC = x_NC[rows].requires_grad_()
            logits_RP = ops.linear(x_RC, weight_PC)
            logprobs_R = _logprobs_of(ops, logits_RP, targets_N[rows], words)
        logprobs.view(-1)[rows] = logprobs_R
        inputs = [get_gradient_edge(x_RC), get_gradient_edge(logits_RP)]
        del logits_RP
        dx_NC[rows], dlogits_RP = torch.autograd.grad(logprobs_R, inputs, dy_N[rows])
        # Autograd would make this chunk's whole term at once, which is as large as the weight.
        for some in _slices(len(weight_PC), words_at_once):
            dweight_PC[some].add_(ops.linear(dlogits_RP[:, some].T, x_NC[rows].T))
        del logprobs_R, inputs, dlogits_RP
    return logprobs, dx_NC, dweight_PC.to(weight_PC.dtype)


def _logprobs_of(ops: HeadOps, logits_RP: Tensor, targets_R: Tensor, words: int) -> Tensor:
    """The softmax never sees the padding, whose gradient is thus zero."""
    return ops.token_logprobs(logits_RP if logits_RP.shape[1] == words else logits_RP[:, :words], targets_R)


def _cross_entropy_logprobs(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    """The form of which the compiler makes one kernel each way. Of `gather` it would make an FP32 gradient."""
    return -F.cross_entropy(logits_NV.float(), targets_N, reduction="none")


class _EagerLogprobs(torch.autograd.Function):
    """Log-softmax and gather in one. Autograd would first spread each token's gradient into a row of zeros."""

    @staticmethod
    def forward(ctx: Any, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
        ctx.save_for_backward(logits_NV, targets_N)
        return torch.cat(
            [
                logits_NV[rows].float().log_softmax(-1).gather(-1, targets_N[rows, None])[:, 0]
                for rows in _upcast_together(logits_NV)
            ]
        )

    @staticmethod
    def backward(ctx: Any, dy_N: Tensor) -> tuple[Tensor, None]:
        logits_NV, targets_N = ctx.saved_tensors

        def gradient(rows: slice) -> Tensor:
            dy_R1 = dy_N[rows, None]
            return logits_NV[rows].float().softmax(-1).mul_(-dy_R1).scatter_add_(-1, targets_N[rows, None], dy_R1)

        if len(parts := _upcast_together(logits_NV)) == 1:
            return gradient(parts[0]).to(logits_NV.dtype), None
        dlogits_NV = torch.empty_like(logits_NV)
        for rows in parts:
            dlogits_NV[rows] = gradient(rows)
        return dlogits_NV, None


def _upcast_together(logits_NV: Tensor) -> list[slice]:
    most = _UPCAST_ON_HOST if logits_NV.is_cpu else _UPCAST_ON_DEVICE
    is_whole = logits_NV.dtype == torch.float32 or logits_NV.numel() <= most
    return [slice(None)] if is_whole else _slices(len(logits_NV), most // logits_NV.shape[1])


def _slices(length: int, most: int) -> list[slice]:
    return [slice(start, start + max(1, most)) for start in range(0, length, max(1, most))]


def _identity(tensor: Tensor) -> tuple[object, ...]:
    """What a tensor shares with its unchanged views, and with no other that is alive."""
    return tensor.data_ptr(), tensor._version, tensor.dtype, tensor.shape, tensor.stride()

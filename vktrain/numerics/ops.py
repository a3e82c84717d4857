"""The op registry: each op's reference, with its sample inputs and the key of its limits.

The references are elementary arithmetic, and share no kernel choice with any backend. One class serves twice.
Given high-precision tensors it is the reference. Given the tensors that the candidate saw it is the control: it
computes in FP32 and rounds to nearest, forward and backward, so its error is what a correct kernel may have.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor

from vktrain.backend import OpFormats, Ops
from vktrain.backend.formats import DTYPES
from vktrain.backend.ops import OP_NAMES
from vktrain.backend.quantization import QUANTIZED_DTYPES
from vktrain.numerics.call import Call, Tensors, elements_at_once
from vktrain.numerics.pieces import in_pieces
from vktrain.numerics.probes import even_groups, window_edges
from vktrain.numerics.quantization import add_to_gradient, by_recipe, exact_product
from vktrain.numerics.rounding import round_to
from vktrain.numerics.routing import best_experts, group_sizes, wrong_experts

Formats = Callable[[str, torch.dtype], OpFormats | None]
Method = TypeVar("Method", bound=Callable[..., object])

_LOG2_E = 1.4426950408889634
_SHORTEST_PIECE = 256


@dataclass(frozen=True)
class OpSpec:
    """What the shadow and `verify` know about an op. As a decorator, it registers the op's reference."""

    #: Given a `SampleMaker` and the sizes that a block declares, returns the op's arguments by name. An op that
    #: has none is sampled in `edge_cases`, with the others of its quantized linear or its mixture of experts.
    sample: Callable[..., Mapping[str, Tensor | int | float]] | None
    #: The arguments that have a value for each token, and the axis of their tokens.
    per_token: tuple[str, ...]
    time_axis: int = 1
    #: Those of them that a KV cache extends with earlier tokens.
    cached: tuple[str, ...] = ()
    #: The arguments that are the model's position tables.
    tables: tuple[str, ...] = ()
    #: How a call is cut into slices that can be replayed alone.
    slicing: Literal["tokens", "matmul", "columns", "groups", "quantized rows", "quantized tile"] = "tokens"
    #: Whether its control is no more than the FP32 reference with each result rounded.
    rounds_once: bool = True
    #: Its entry under `limits` in contract.yaml.
    limits: str = "op"
    #: Which of the static tolerances `verify` shows beside the verdict.
    static_tolerance: Literal["elementwise", "reduction", "attention", "logprobs"] = "reduction"
    #: The ops that its default is made of. A backend may fuse them, so training need not call them.
    parts: tuple[str, ...] = ()
    #: Given a recorded call's tensors and, by name, its numbers, returns a made-up call to check besides.
    probe: Callable[..., Call | None] | None = None
    has_backward: bool = True
    #: The names of its results.
    results: tuple[str, ...] = ("out",)
    #: For an op that chooses among discrete values: given a call and the contract, the right results, with near-ties
    #: decided as the call did. They take the place of the reference and the control.
    choices: Callable[..., Tensors] | None = None
    #: For such an op: given the place, a wrong result and the right one, the finding's own sentence.
    says: Callable[[str, Tensor, Tensor], str] | None = None
    #: For a matmul with no argument `per_token`: the length of the longest sum behind each result and gradient.
    terms: Callable[[Tensors], Mapping[str, int]] | None = None
    #: The two quantized operands whose products it may sum in a declared short accumulator.
    summed_short: tuple[str, ...] = ()
    #: For an op whose rows belong to experts: how many each has. Each expert's part of a result is judged alone too.
    picks: Callable[[Tensors], list[int]] | None = None
    #: The names of all arguments in order, taken from the reference.
    arguments: tuple[str, ...] = ()

    def __call__(self, reference: Method) -> Method:
        OPS[reference.__name__] = replace(self, arguments=tuple(inspect.signature(reference).parameters)[1:])
        return reference


OPS: dict[str, OpSpec] = {}
QUANTIZED_OPS = ("quantize", "scaled_matmul")


def _grouped_terms(inputs: Tensors) -> dict[str, int]:
    _, outer, inner = inputs["weight"].shape
    longest = {"out": inner, "x": outer, "weight": max(group_sizes(inputs["ends"]))}
    return longest if inputs["x"].itemsize == 2 else {}


class ReferenceOps(Ops):
    """The reference. With a backend's `formats` and the contract's `logit_margin`, the control."""

    def __init__(self, formats: Formats | None = None, logit_margin: float = 0.0) -> None:
        self._is_control, self._logit_margin = formats is not None, logit_margin
        self._formats = formats or (lambda op, dtype: None)

    @OpSpec(
        lambda make, width: {"ids": make.ids, "weight": make.weight(make.vocabulary, width, in_fp32=True)},
        per_token=("ids",),
        slicing="columns",
        static_tolerance="elementwise",
    )
    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        # Unlike weight[ids], index_select has a gradient that repeats from run to run.
        return self._run(
            "embedding", lambda table: table.index_select(0, ids.flatten()).unflatten(0, ids.shape), weight
        )

    @OpSpec(lambda make, shape: make.matmul_operands(*shape), per_token=("x",), slicing="matmul", limits="op.linear")
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._run("linear", lambda x, weight: x @ weight.T, x, weight)

    @OpSpec(
        lambda make, size: {"x": make.per_token(size), "bias": make.weight(size)}, per_token=("x",), slicing="columns"
    )
    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return self._run("add_bias", lambda x, bias: x + bias, x, bias)

    @OpSpec(
        lambda make, size, eps, in_fp32=False: make.norm_operands(size, in_fp32) | {"eps": eps},
        per_token=("x",),
        limits="op.rms_norm",
    )
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        def formula(x: Tensor, weight: Tensor) -> Tensor:
            return x * (1 / ((x * x).mean(-1, keepdim=True) + eps).sqrt()) * weight

        return self._run("rms_norm", formula, x, weight)

    @OpSpec(
        lambda make, size: {"gate": make.per_token(size, std=3), "up": make.per_token(size)},
        per_token=("gate", "up"),
        static_tolerance="elementwise",
    )
    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._run("swiglu", lambda gate, up: gate * gate.sigmoid() * up, gate, up)

    @OpSpec(
        lambda make, shape: {"x": make.per_head(*shape)} | make.tables(),
        per_token=("x",),
        time_axis=2,
        tables=("cos", "sin"),
        static_tolerance="elementwise",
    )
    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def formula(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            (x1, x2), (cos1, cos2), (sin1, sin2) = (t.chunk(2, dim=-1) for t in (x, cos, sin))
            return torch.cat((x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2), dim=-1)

        return self._run("rope", formula, x, cos, sin)

    @OpSpec(
        lambda make, q, kv: make.attention_operands(q, kv),
        per_token=("q", "k", "v"),
        time_axis=2,
        cached=("k", "v"),
        rounds_once=False,
        limits="op.attention",
        static_tolerance="attention",
    )
    def attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
        return self._attend("attention", q, k, v, segments, k.shape[2])

    @replace(
        OPS["attention"],
        sample=lambda make, q, kv, window: make.attention_operands(q, kv) | {"window": window},
        parts=("attention",),
        probe=window_edges,
    )
    def sliding_window_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None, window: int) -> Tensor:
        # Its default calls `attention`, and so has the formats that are declared for that.
        op = "sliding_window_attention" if self._formats("sliding_window_attention", q.dtype) else "attention"
        return self._attend(op, q, k, v, segments, min(window, k.shape[2]))

    @OpSpec(
        lambda make: {"logits": make.per_token(make.vocabulary, std=3), "targets": make.ids},
        per_token=("logits", "targets"),
        rounds_once=False,
        static_tolerance="logprobs",
    )
    def token_logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        def formula(logits: Tensor) -> Tensor:
            top = logits.detach().amax(-1)
            shifted = logits - top[..., None]
            normaliser = shifted.exp().sum(-1).log()
            if self._is_control:
                # A kernel may hold the normaliser in FP32 at the size of the logits. That error is all there is
                # to see of a token that the model is sure of, so the control has it in full, and not by luck.
                rounding = torch.finfo(torch.float32).eps * (top.abs() + self._logit_margin)
                normaliser = normaliser + rounding * (1 + normaliser - normaliser.detach())
            return shifted.gather(-1, targets[..., None])[..., 0] - normaliser

        return self._run("token_logprobs", formula, logits, keep_fp32=True)

    @OpSpec(
        lambda make, width: make.matmul_operands(make.vocabulary, width) | {"targets": make.ids},
        per_token=("x", "targets"),
        rounds_once=False,
        static_tolerance="logprobs",
        parts=("linear", "token_logprobs"),
    )
    def linear_logprobs(self, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if declared := self._formats("linear_logprobs", x.dtype):
            x, weight = (round_to(t.float(), declared.operands).to(t.dtype) for t in (x, weight))
        # Upcast once, so that the weight's gradient is rounded once.
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        rows = max(1, 2 * elements_at_once(x.device) // len(weight))
        pieces = [
            [(at,), (), (at,)] for at in (slice(first, first + rows) for first in range(0, targets.numel(), rows))
        ]

        def of_rows(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            return self.token_logprobs(self.linear(x, weight), targets)

        return in_pieces(of_rows, pieces, (targets.numel(),), x.flatten(0, -2), weight, targets.flatten()).view_as(
            targets
        )

    @OpSpec(
        None,
        per_token=(),
        slicing="quantized rows",
        limits="op.quantize",
        static_tolerance="elementwise",
        results=("out", "scales"),
        choices=lambda call, contract, **how: by_recipe(
            **call.inputs, **how, given=call.outputs, tie=contract.near_tie
        ),
    )
    def quantize(self, x: Tensor, numbers: str, scaling: str) -> tuple[Tensor, Tensor]:
        right = by_recipe(x, numbers, scaling, {})
        return right["out"].to(QUANTIZED_DTYPES[numbers]), right["scales"]

    @OpSpec(
        None,
        per_token=(),
        slicing="quantized tile",
        limits="op.linear",
        terms=lambda inputs: {"out": inputs["a"].shape[1]},
        summed_short=("a", "b"),
    )
    def scaled_matmul(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: str) -> Tensor:
        # Its default calls `linear`, and so has the formats that are declared for that.
        product = exact_product(a, a_scales, b, b_scales, self.linear)
        if declared := self._formats("scaled_matmul", a.dtype):
            product = round_to(product, declared.result)
        return product.to(DTYPES[dtype]) if self._is_control else product

    @OpSpec(
        None,
        per_token=("scores",),
        limits="op.quantize",
        static_tolerance="elementwise",
        has_backward=False,
        choices=lambda call, contract, k: best_experts(call.inputs["scores"], k, call.outputs),
        says=wrong_experts,
    )
    def top_k(self, scores: Tensor, k: int) -> Tensor:
        return best_experts(scores, k, {})["out"].long()

    @OpSpec(None, per_token=("logits", "balancing"))
    def router_softmax(self, logits: Tensor, balancing: Tensor) -> Tensor:
        def formula(logits: Tensor) -> Tensor:
            powers = (logits - logits.detach().amax(-1, keepdim=True)).exp()
            return add_to_gradient(powers / powers.sum(-1, keepdim=True), balancing)

        return self._run("router_softmax", formula, logits)

    @OpSpec(
        None,
        per_token=(),
        slicing="groups",
        limits="op.linear",
        parts=("linear",),
        probe=even_groups,
        terms=_grouped_terms,
        picks=lambda inputs: group_sizes(inputs["ends"]),
    )
    def grouped_linear(self, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        def formula(x: Tensor, weight: Tensor) -> Tensor:
            groups = zip(x.tensor_split(ends[:-1].tolist()), weight.unbind(), strict=True)
            return torch.cat([rows @ matrix.T for rows, matrix in groups])

        # Its default calls `linear`, and so has the formats that are declared for that.
        return self._run("grouped_linear" if self._formats("grouped_linear", x.dtype) else "linear", formula, x, weight)

    def _attend(self, op: str, q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None, window: int) -> Tensor:
        declared, dtype = self._formats(op, q.dtype), q.dtype
        stored = partial(_stored, dtype=dtype, declared=declared) if declared or dtype.itemsize < 4 else None

        def last_queries(q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
            first, position = k.shape[2] - q.shape[2], torch.arange(k.shape[2], device=q.device)
            hidden = (position > position[first:, None]) | (position <= position[first:, None] - window)
            if segments is not None:
                hidden = (hidden | (segments[:, first:, None] != segments[:, None, :]))[:, None, None]
            mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -torch.inf)
            q_BKGTD, scale = q.unflatten(1, (k.shape[1], -1)), q.shape[-1] ** -0.5
            return masked_attention(q_BKGTD, k[:, :, None], v[:, :, None], mask, scale, stored).flatten(1, 2)

        def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # A piece has no more queries than a window has keys, and so sees at most twice as many.
            most = max(window, _SHORTEST_PIECE)
            scores = q.shape[:2].numel() * min(k.shape[2], 2 * most)
            step, cached = min(most, max(1, elements_at_once(q.device) // scores)), k.shape[2] - q.shape[2]
            every, ids, pieces = slice(None), [] if segments is None else [segments], []
            for first in range(0, q.shape[2], step):
                rows, seen = (
                    slice(first, first + step),
                    slice(max(0, cached + first + 1 - window), cached + first + step),
                )
                pieces.append([(every, every, rows), *[(every, every, seen)] * 2, *[(every, seen)] * len(ids)])
            return in_pieces(last_queries, pieces, q.shape, q, k, v, *ids)

        return self._run(op, formula, q, k, v)

    def _run(self, op: str, formula: Callable[..., Tensor], *operands: Tensor, keep_fp32: bool = False) -> Tensor:
        dtype = operands[0].dtype
        upcast = [operand.to(torch.promote_types(dtype, torch.float32)) for operand in operands]
        if declared := self._formats(op, dtype):
            result = round_to(formula(*(round_to(t, declared.operands) for t in upcast)), declared.result)
        else:
            result = formula(*upcast)
        return result if keep_fp32 else result.to(dtype)


# Otherwise an op would inherit its default kernel as its reference, and be judged against itself.
if _unregistered := [op for op in OP_NAMES if op not in OPS]:
    raise NotImplementedError(f"ReferenceOps has no registered reference for {', '.join(_unregistered)}")


def is_composite(op: str | None) -> bool:
    """Whether the op is made of other ops, whose faults it then shows too."""
    return op in OPS and bool(OPS[op].parts)


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    stored: Callable[[Tensor], Tensor] | None,
    dropout: Tensor | None = None,
) -> Tensor:
    """softmax(scale q k^T + mask) v. `stored` rounds wherever an honest kernel keeps a low-precision tensor.

    Two matmuls round the scores and the probabilities. A fused kernel keeps those in FP32, but its backward
    takes the softmax's row sums from the rounded output. The control does both, so that either kind passes.
    `dropout` has a factor for each probability.
    """
    scores = q @ k.mT
    scores = torch.add(mask, stored(scores) if stored else scores, alpha=scale)
    # exp2 has no slow path for the masked scores, as exp has on some processors.
    weights = ((scores - scores.detach().amax(-1, keepdim=True)) * _LOG2_E).exp2()
    if stored is None:
        return (weights if dropout is None else weights * dropout) @ v / weights.sum(-1, keepdim=True)
    probabilities = weights / weights.detach().sum(-1, keepdim=True)
    # The divisor is 1. Its gradient is the row sum, which autograd thus takes from the rounded output.
    return stored(stored(probabilities if dropout is None else probabilities * dropout) @ v) / probabilities.sum(
        -1, keepdim=True
    )


def _stored(x: Tensor, dtype: torch.dtype, declared: OpFormats | None) -> Tensor:
    return (round_to(x, declared.operands) if declared else x).to(dtype).float()

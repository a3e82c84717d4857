"""What a recorded call of vktrain's own model was a call to, and how to run it again with any `Ops`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from vktrain.backend import OpFormats, Ops
from vktrain.backend.formats import DTYPES
from vktrain.config.schema import ModelConfig, Precision
from vktrain.model.families import model_spec
from vktrain.model.routing import Router
from vktrain.model.spec import BlockSpec, ComputeContext
from vktrain.numerics.by_expert import with_worst_expert
from vktrain.numerics.call import HOST, Call, Function, Results, Tensors, elements_at_once, reference_dtype, replay
from vktrain.numerics.contract import load_contract
from vktrain.numerics.metrics import aligned, measure, measure_gradients
from vktrain.numerics.ops import OPS, QUANTIZED_OPS, Formats, ReferenceOps
from vktrain.numerics.quantization import coherence, error_names, replayed_linears
from vktrain.numerics.routing import ROUTER_LOGITS, ROUTING, STACKED, ReferenceRouter
from vktrain.record.schema import Direction, ErrorMetrics, Observation


@dataclass(frozen=True)
class CallSite:
    """A block, or one op within it."""

    model: ModelConfig
    precision: Precision
    where: str
    op: str | None = None
    call: int = 0
    #: The op's arguments that are numbers or names.
    constants: dict[str, int | float | str] = field(default_factory=dict)
    compiled: bool = False
    #: The block's weight that the op was given, if any.
    weight: str | None = None
    #: In a quantized linear: the product that the call belongs to, and the operand that it quantizes.
    product: str | None = None
    operand: str | None = None

    @property
    def check(self) -> Literal["op", "block"]:
        return "op" if self.op else "block"

    @property
    def block(self) -> BlockSpec:
        return model_spec(self.model).blocks[self.where]

    @property
    def arguments(self) -> tuple[str, ...]:
        return (OPS[self.op] if self.op else self.block).arguments

    @property
    def tables(self) -> tuple[str, ...]:
        """The arguments that are position tables."""
        return (OPS[self.op] if self.op else self.block).tables

    @property
    def mixes_tokens(self) -> bool:
        """Whether a token's result depends on earlier tokens."""
        return "segments" in self.arguments

    @property
    def per_token(self) -> tuple[str, ...]:
        """The arguments that have a value for each token."""
        if self.op:
            return (*OPS[self.op].per_token, *["segments"] * self.mixes_tokens)
        errors = (name for key in self.block.weights for name in error_names(key))
        return (*(name for name in self.arguments if name not in self.tables), *errors, ROUTING)

    def label(self, direction: Direction, name: str) -> tuple[Direction, str]:
        """The direction and the name of a result in messages. A quantized product may belong to the backward pass."""
        if not self.product:
            return direction, name
        of = self.operand and self.operand + f" for {self.product}" * (self.product != "out")
        label = f"{name} of {of}" if name != "out" else of or self.product
        return "forward" if self.product == "out" else "backward", label

    def dtype(self, call: Call) -> torch.dtype:
        """The dtype that the call computed in."""
        if "dtype" in self.constants:
            return DTYPES[str(self.constants["dtype"])]
        return (
            next(t.dtype for t in call.inputs.values() if t.is_floating_point()) if self.op else DTYPES[self.precision]
        )

    def terms(self, call: Call, gradient: str | None = None) -> int:
        """How many terms 16-bit matmuls sum on the way to an element of the result, or of this input's gradient."""
        if not self.per_token:
            terms = OPS[str(self.op)].terms
            return terms(call.inputs).get(gradient or "out", 0) if terms else 0
        first = call.inputs[self.per_token[0]]
        if self.dtype(call).itemsize > 2 or not first.is_floating_point():
            return 0
        matrices = {n: t.shape for n, t in call.inputs.items() if t.ndim == 2 and n not in self.per_token + self.tables}
        if gradient is None:
            return sum(columns for _, columns in matrices.values())
        # A sum over a stack's rows stays within one expert's.
        heights = {n: rows // (self.model.experts if n.startswith(STACKED) else 1) for n, (rows, _) in matrices.items()}
        return sum(first.shape[:-1].numel() if name == gradient else rows for name, rows in heights.items())

    def picks(self, call: Call) -> list[int]:
        """How many rows each expert has in the call. Nothing, if it has no experts."""
        if self.op:
            picks = OPS[self.op].picks
            return picks(call.inputs) if picks else []
        routing = call.inputs.get(ROUTING)
        return [] if routing is None else routing.cpu().flatten().bincount(minlength=self.model.experts).tolist()

    def function(self, ops: Ops, dtype: torch.dtype | None = None) -> Function:
        """The op or the block as eager code on `ops`."""
        if (op := self.op) is not None:

            def run_op(inputs: Tensors) -> Tensors:
                results, names = getattr(ops, op)(*self.positional(inputs | self.constants)), OPS[op].results
                return dict(zip(names, results, strict=True)) if len(names) > 1 else {"out": results}

            return run_op
        ctx, block = ComputeContext(ops, self.model, dtype or DTYPES[self.precision]), self.block

        def run(inputs: Tensors) -> Tensors:
            weights, arguments = {key: inputs[key] for key in block.weights}, self.positional(inputs)
            own = replaying(ctx, block, inputs)
            return block_outputs(block, block.function(own, weights, *arguments), arguments, own)

        return run

    def positional(self, given: Mapping[str, Any]) -> list[Any]:
        """The arguments in order, up to the last one given. A plugin may name its own as it likes."""
        values = [given.get(name) for name in self.arguments]
        while values[-1] is None:
            values.pop()
        return values


@dataclass(frozen=True)
class ReplayResult:
    """A call with what the reference and the control give for it."""

    site: CallSite
    call: Call
    reference: Results
    control: Results
    #: The backend's declared formats, which the control rounds to.
    formats: Formats = lambda op, dtype: None

    @property
    def device(self) -> torch.device:
        return self.reference.outputs["out"].device

    def to(self, device: torch.device) -> "ReplayResult":
        return replace(
            self, call=self.call.to(device), reference=self.reference.to(device), control=self.control.to(device)
        )

    def observations(self, got: Results | None = None) -> list[Observation]:
        """The errors of the call's own results, or of `got` in their place."""
        site, got = self.site, got or self.call.results()
        spec, results = OPS.get(site.op or ""), list(aligned(got, self.reference, self.control))
        gradients = [tensors for direction, _, tensors in results if direction == "backward"]
        outputs = [tensors for direction, _, tensors in results if direction == "forward"]
        measured = [(_measure_choices if spec and spec.choices else measure)(*each) for each in outputs]
        measured += measure_gradients(gradients, site.dtype(self.call))
        terms = [site.terms(self.call, name) for name in (*[None] * len(got.outputs), *got.gradients)]
        if spec and spec.summed_short and results:
            operands = [self.call.inputs[name] for name in spec.summed_short]
            terms[0], error = short_sum(self.formats(str(site.op), operands[0].dtype), terms[0], operands)
            own = measured[0]
            measured[0] = replace(
                own, control_error=math.hypot(own.control_error, error), control_peak=own.control_peak + 2 * error
            )
        labels = [site.label(way, name) for way, name, _ in results]
        observations = [
            Observation(site.check, site.op, way, site.where, name, figures, site.call, weight=site.weight, terms=count)
            for (way, name), figures, count in zip(labels, measured, terms, strict=True)
        ]
        if spec and spec.says and results and measured[0].error and measured[0].standing == "measured":
            return [replace(observations[0], says=spec.says(site.where, *outputs[0][:2]))]
        picks = site.picks(self.call)
        for index, name in enumerate((*got.outputs, *got.gradients) if picks else ()):
            if site.op or name.startswith(STACKED):
                is_stack = name == "weight" or not site.op
                observations[index] = with_worst_expert(observations[index], results[index][2], picks, is_stack)
        return observations


def _measure_choices(got: Tensor, reference: Tensor, control: Tensor) -> ErrorMetrics:
    """`measure`, which is quick where every choice is right."""
    if got.shape == reference.shape and torch.equal(got := got.float(), reference):
        return ErrorMetrics(elements=max(1, got.numel()))
    return measure(got, reference, control)


def short_sum(declared: OpFormats | None, terms: int, operands: Sequence[Tensor] = ()) -> tuple[int, float]:
    """For a sum in a declared accumulator: the terms that would shrink one in FP32 as much, and its relative error.

    Cuts toward zero add up only as far as the terms have one sign, which the quantized `operands` tell.
    """
    if not (declared and (accumulator := declared.accumulator)):
        return terms, 0.0
    contract, short = load_contract(), min(terms, accumulator.terms or terms)
    step = 2.0**-accumulator.mantissa_bits
    shrink = contract.short_sum_shrink * step * short * (coherence(operands[0], operands[1], short) if operands else 1)
    return terms + round(shrink / contract.shrink_per_term), contract.short_sum_error * step * math.sqrt(short)


def control_ops(formats: Formats) -> ReferenceOps:
    """The control for a backend that declares these formats."""
    return ReferenceOps(formats, load_contract().logit_margin)


def reference_and_control(
    model: ModelConfig, precision: Precision, formats: Formats, device: torch.device = HOST
) -> tuple[ComputeContext, ComputeContext]:
    """The contexts in which whole blocks are replayed on `device`."""
    dtype = DTYPES[precision]
    reference = ComputeContext(ReferenceOps(), model, reference_dtype(dtype, device))
    return reference, ComputeContext(control_ops(formats), model, dtype)


def replay_trusted(
    site: CallSite, call: Call, formats: Formats, device: torch.device = HOST, quick: bool = False
) -> ReplayResult:
    """Replays the call as the reference and as the control. A `quick` reference is FP32, even for an FP32 call."""
    trusted, dtype = call, site.dtype(call)
    if site.op and (choices := OPS[site.op].choices):
        call = replace(call, outputs={name: output.float() for name, output in call.outputs.items()})
        right = Results(choices(call.to(device), load_contract(), **site.constants), {})
        return ReplayResult(site, call, right, right, formats)
    if site.tables and not site.op:
        tables = model_spec(site.model).reference_tables(call.inputs[site.arguments[0]].shape[1])
        tables = tables if device == HOST else {name: table.float() for name, table in tables.items()}
        trusted = replace(call, inputs=call.inputs | {name: tables[name] for name in site.tables})
    high = torch.float32 if quick else reference_dtype(dtype, device)
    reference = control = _replay_in_pieces(site, site.function(ReferenceOps(), high), trusted, device, high)
    is_declared = any(formats(op, dtype) for op in OPS)
    if site.op and (operands := OPS[site.op].summed_short):
        is_declared = bool(formats(site.op, call.inputs[operands[0]].dtype) or formats("linear", torch.float32))
    if high == torch.float32 != dtype and site.op and OPS[site.op].rounds_once and not is_declared:
        control = Results(*({name: t.to(dtype) for name, t in group.items()} for group in vars(reference).values()))
    elif high != dtype or is_declared:
        control = _replay_in_pieces(site, site.function(control_ops(formats)), trusted, device, None)
    return ReplayResult(site, call, reference, control, formats)


def _replay_in_pieces(
    site: CallSite, function: Function, call: Call, device: torch.device, dtype: torch.dtype | None
) -> Results:
    """`replay`, a few sequences at a time. A weight's gradient is summed before it is rounded."""
    per_token = [name for name in site.per_token if name in call.inputs]
    if not per_token:
        return replay(function, call, device, dtype, device, trusted=True)
    count = len(call.inputs[per_token[0]])
    widest = max(
        t.numel()
        for t in (*(call.inputs[n] for n in per_token if n in site.arguments), *call.output_gradients.values())
    )
    # A block's intermediates are several times as wide as its input.
    step = max(1, elements_at_once(device) * count // (max(widest, 1) * (1 if site.op else 8)))
    if step >= count:
        results = replay(function, call, device, dtype, device, trusted=True)
        # A slice of attention has the gradients of only its last keys.
        for name in set(OPS[site.op].cached if site.op else ()) & set(call.gradients):
            if call.gradients[name].shape[2] == call.inputs[per_token[0]].shape[2]:
                results.gradients[name] = results.gradients[name][:, :, -call.gradients[name].shape[2] :]
        return results
    weights = {
        name: call.inputs[name].to(dtype or torch.float32) for name in call.differentiable if name not in per_token
    }
    pieces, sums = [], dict[str, Tensor]()
    for rows in (slice(start, start + step) for start in range(0, count, step)):
        inputs = call.inputs | weights | {name: call.inputs[name][rows] for name in per_token}
        upstream = {name: gradient[rows] for name, gradient in call.output_gradients.items()}
        pieces.append(replay(function, Call(inputs, call.differentiable, {}, upstream), device, dtype, device, True))
        for name in weights.keys() & pieces[-1].gradients.keys():
            term = pieces[-1].gradients.pop(name)
            sums[name] = sums[name].add_(term) if name in sums else term
    outputs = {
        name: first if name in site.tables else torch.cat([piece.outputs[name] for piece in pieces])
        for name, first in pieces[0].outputs.items()
    }
    gradients = {name: torch.cat([piece.gradients[name] for piece in pieces]) for name in pieces[0].gradients}
    return Results(
        outputs, gradients | {name: total.to(dtype or call.inputs[name].dtype) for name, total in sums.items()}
    )


def replaying(ctx: ComputeContext, block: BlockSpec, recorded: Mapping[str, Tensor]) -> ComputeContext:
    """The context in which a block repeats what rounding made chaotic: its routing, or its linears' errors."""
    kind = ReferenceRouter if isinstance(ctx.ops, ReferenceOps) else Router
    router = kind(recorded.get(ROUTING)) if "router" in block.weights else None
    return replace(ctx, linears=replayed_linears(block.weights, recorded), router=router)


def block_outputs(block: BlockSpec, out: Tensor, arguments: Sequence[Tensor], ctx: ComputeContext) -> Tensors:
    """A block's result, its router's logits and its position tables. Wrong tables barely move a short sequence."""
    given = dict(zip(block.arguments, arguments, strict=False))
    logits = {ROUTER_LOGITS: ctx.router.logits_BTE} if ctx.router else {}
    return {"out": out} | logits | {name: given[name].to(ctx.dtype) for name in block.tables}


def routing_call(block: CallSite, logits_BTE: Tensor, experts_BTK: Tensor) -> tuple[CallSite, Call]:
    """The call of `top_k` by which a block has picked its experts."""
    site = replace(block, op="top_k", call=1, constants={"k": block.model.experts_per_token}, compiled=False)
    return site, Call({"scores": logits_BTE}, (), {"out": experts_BTK})


def direct_ops(block: BlockSpec, is_quantized: bool = False) -> list[str]:
    """The ops that the block trains with on every backend."""
    parts = {part for op in block.ops for part in OPS[op].parts}
    if is_quantized and block.linears:
        return [*(op for op in block.ops if op not in (*parts, "linear")), *QUANTIZED_OPS]
    return [op for op in block.ops if op not in parts]

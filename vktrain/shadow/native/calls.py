"""`block`: the block that really ran, compiled or not. `op`: each op in an eager rerun of that block."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.model.decoder import Block
from vktrain.numerics.balancing import balancing_call, balancing_observations, hides_balancing, of_router
from vktrain.numerics.call import HOST, Call, Results, Tensors, copy_as_laid_out, replay
from vktrain.numerics.call_site import CallSite, ReplayResult, block_outputs, routing_call
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judge
from vktrain.numerics.messages import INCOMING_GRADIENT
from vktrain.numerics.metrics import largest
from vktrain.numerics.products import ProductRecorder, naming_staleness
from vktrain.numerics.recorder import CallRecorder, RecordingOps, copy_of
from vktrain.numerics.routing import ROUTING
from vktrain.record.schema import ErrorMetrics, Observation
from vktrain.shadow.native.check import Check, Round, watch_products
from vktrain.shadow.native.context import ShadowContext

# Not even the product of two such values overflows.
_SAFE_IN_FP16 = math.sqrt(torch.finfo(torch.float16).max)


class CallCheck(Check):
    """Records one micro-batch through a block, or one sequence of it, and replays the block and each of its ops."""

    def __init__(self, context: ShadowContext) -> None:
        super().__init__(context)
        #: This step's worst call of each op, and of each direction, among those that exceeded a limit.
        self._suspects: dict[tuple[str | None, str | None], tuple[float, ReplayResult]] = {}
        #: For each suspect block, whether its eager rerun exceeded a limit too.
        self.rerun_failed: dict[str, bool] = {}
        #: The calls that gave NaN or infinity although their inputs and true results are far inside FP16's range.
        self.needless_overflows: list[Observation] = []
        #: The blocks whose replay did not fit in memory.
        self.not_run: list[str] = []
        #: For each block with quantized linears, `ProductRecorder.format_error`.
        self.format_errors: dict[str, float] = {}
        self._contract, self._judge = load_contract(), Judge(context.backend, context.device)
        self._recorders: dict[str, CallRecorder] = {}
        self._products: dict[str, ProductRecorder] = {}
        self._of_products: list[Observation] = []
        self._routings: dict[str, tuple[Tensor, Tensor]] = {}
        #: By block, the dtypes in which the engine has given it its weights.
        self._dtypes: dict[str, dict[str, torch.dtype]] = {}

    def before_step(self, due: Round, hooks: ExitStack) -> None:
        for name in due.blocks:
            self._record(self.context.engine.model.blocks[name], due, hooks)

    def before_update(self, due: Round, loss: Tensor) -> list[Observation]:
        observations = self._of_products
        for name in due.blocks:
            block, call = self.context.engine.model.blocks[name], self._recorders.pop(name).close()
            call = replace(call, inputs=call.inputs | self.context.weights_of(block))
            if name in self.not_run:
                continue
            try:
                if products := self._products.pop(name, None):
                    call, self.format_errors[name] = products.completed(call), float(products.format_error)
                observations += self._check(block, call, due)
            except torch.OutOfMemoryError:
                self.not_run.append(name)
        return observations

    def suspect(self, seen: Observation) -> ReplayResult | None:
        """The replayed call behind an observation, if it was kept."""
        _, replayed = self._suspects.get((seen.op, seen.direction), (0, None))
        is_same = replayed and (replayed.site.check, replayed.site.where, replayed.site.call) == (
            seen.check,
            seen.where,
            seen.call,
        )
        return replayed if is_same else None

    def forget(self) -> None:
        self._recorders, self._suspects, self.rerun_failed, self.format_errors = {}, {}, {}, {}
        self.needless_overflows, self.not_run, self._products, self._of_products = [], [], {}, []

    def _record(self, block: Block, due: Round, hooks: ExitStack) -> None:
        spec, device, passes_seen = block.spec, self.context.device, 0

        def keep(name: str, tensor: Tensor) -> Tensor:
            if due.sequence is None:
                return copy_as_laid_out(tensor, device)
            part = tensor[: due.tokens] if name in spec.tables else tensor[due.sequence, None, : due.tokens]
            return part.detach().to(device, copy=True)

        def before(block: Any, arguments: tuple[Tensor, ...]) -> None:
            if passes_seen == due.micro_batch:
                # A weight's gradient is that of the whole micro-batch.
                weights = {} if due.is_spot else dict(block.named_parameters())
                self._dtypes[spec.name] = {key: weight.dtype for key, weight in weights.items()}
                inputs = dict(zip(spec.arguments, arguments, strict=False)) | weights
                timer = partial(self.context.clock.charge, due.activity)
                self._recorders[spec.name] = CallRecorder(inputs, timer, keep, borrowed=weights)

        def after(block: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            nonlocal passes_seen
            if passes_seen == due.micro_batch:
                self._recorders[spec.name].returned(block_outputs(spec, output, arguments, block.ctx))
                if block.ctx.router:
                    self._recorders[spec.name].call.inputs[ROUTING] = keep(ROUTING, block.ctx.router.experts_BTK)
                    # Even a spot check judges every token's experts, which costs little.
                    self._routings[spec.name] = block.ctx.router.logits_BTE, block.ctx.router.experts_BTK
            passes_seen += 1

        hooks.enter_context(block.register_forward_pre_hook(before))
        hooks.enter_context(block.register_forward_hook(after))
        if block.linears:
            self._record_products(block, due, hooks)

    def _record_products(self, block: Block, due: Round, hooks: ExitStack) -> None:
        """Judges the block's quantized products as they are computed, since a rerun would not see what is stale."""
        context, name, length = self.context, block.spec.name, self.context.config.seq_len

        def judge(site: CallSite, call: Call) -> None:
            # The block's replay takes these products as they are, so every row that it takes is judged here.
            is_whole = due.is_spot and site.op == "scaled_matmul" and site.product != "dweight"
            seen = self._observe(site, call.to(context.device), due, is_whole=is_whole)
            if any(map(self._contract.exceeded_by, seen)):
                seen = naming_staleness(seen, site, call, block.ctx.ops)
            self._of_products += seen

        site = CallSite(context.config.model, context.precision, name)
        if due.sequence is None or due.tokens is None:
            recorder = ProductRecorder(site, (context.layout.rows, length), context.device, judge)
        else:
            rows = slice(due.sequence * length, due.sequence * length + due.tokens)
            recorder = ProductRecorder(site, (1, due.tokens), context.device, judge, rows, keep_gradient=None)
        self._products[name] = recorder
        watch_products(context, block, due, recorder, hooks, lambda: self.not_run.append(name))

    def _check(self, block: Block, call: Call, due: Round) -> list[Observation]:
        context, device = self.context, self.context.backend.device
        site = CallSite(context.config.model, context.precision, block.spec.name)
        observations: list[Observation] = []
        if ROUTING in call.inputs:
            chosen = routing_call(site, *(t.to(context.device) for t in self._routings.pop(site.where)))
            observations += self._observe(*chosen, due, is_whole=True)
        recording = RecordingOps(
            block.ctx.ops,
            site,
            lambda op, op_call: observations.extend(self._observe(op, op_call, due)),
            context.device,
            self._contract.sampling.alike_calls,
        )

        def run(inputs: Tensors) -> Mapping[str, Tensor]:
            recording.weights = {key: inputs[key] for key in block.spec.weights}
            return site.function(recording)(inputs)

        with_weights = replace(call, differentiable=tuple(dict.fromkeys((*call.differentiable, *block.spec.weights))))
        with _forked_generators(device):
            rerun = replay(run, with_weights, device, results_on=context.device)
        recording.flush()
        recording.weights = {}
        for op in recording.overwrote_gradient:
            broken = ErrorMetrics("broken")
            observations.append(
                Observation("op", op.op, "backward", op.where, INCOMING_GRADIENT, broken, op.call, weight=op.weight)
            )
        if due.is_spot and site.mixes_tokens and due.tokens != context.config.seq_len:
            # The later tokens have added to the gradient of these.
            call = Call(call.inputs, (), call.outputs)
        rerun = Results(rerun.outputs, {name: rerun.gradients[name] for name in call.results().gradients})
        site = replace(site, compiled=block.is_compiled)
        observations += self._observe(site, call, due, rerun)
        if hides_balancing(site) and not due.is_spot:
            del rerun
            observations += self._check_balancing(block, site, balancing_call(call), due)
        return observations

    def _check_balancing(self, block: Block, site: CallSite, call: Call, due: Round) -> list[Observation]:
        ran = _run_again(block, site, call, self._dtypes[site.where], self.context.backend.device)
        # The eager rerun's balancing gradient has been judged in `router_softmax`.
        self.rerun_failed.setdefault(site.where, False)
        site, ran = of_router(site, ran)
        return balancing_observations(self._observe(site, ran.to(self.context.device), due))

    def _observe(
        self, site: CallSite, call: Call, due: Round, rerun: Results | None = None, is_whole: bool = False
    ) -> list[Observation]:
        is_sliced = due.is_spot and not is_whole
        judgment = self._judge.spot(site, call) if is_sliced else self._judge.whole(site, call, not due.is_spot)
        if replayed := judgment.suspect:
            on_host = cache(partial(_kept, replayed))
            for seen in filter(self._contract.exceeded_by, judgment.observations):
                # One call's tensors can take gigabytes, and only the worst gets a capsule.
                if self._contract.score(seen) > self._suspects.get((seen.op, seen.direction), (0.0,))[0]:
                    self._suspects[seen.op, seen.direction] = self._contract.score(seen), on_host()
                if site.op and seen.figures.standing == "broken" and _is_far_inside_fp16(replayed):
                    self.needless_overflows.append(seen)
            if rerun:
                again = replayed.observations(rerun.to(replayed.device))
                self.rerun_failed[site.where] = any(map(self._contract.exceeded_by, again))
        return judgment.observations


def _run_again(
    block: Block, site: CallSite, call: Call, dtypes: Mapping[str, torch.dtype], device: torch.device
) -> Call:
    """The call with its routing and the results of the layer's compiled code.

    The weights are parameters in their live dtypes, so that nothing is compiled anew.
    """
    weights = {key: nn.Parameter(call.inputs[key].to(device, dtype)) for key, dtype in dtypes.items()}
    again = Block(block.spec, replace(block.ctx, ops=copy_of(block.ctx.ops)), weights)
    again.training_function, again.recast_in_backward = block.training_function, block.recast_in_backward

    def run(inputs: Tensors) -> Tensors:
        arguments = site.positional(inputs)
        return block_outputs(block.spec, again(*arguments), arguments, again.ctx)

    arguments = {name: tensor for name, tensor in call.inputs.items() if name not in weights}
    with _forked_generators(device):
        got = replay(run, Call(arguments, site.arguments[:1], {}, call.output_gradients), device, results_on=device)
    assert again.ctx.router
    gradients = {key: weight.grad for key, weight in weights.items() if weight.grad is not None}
    return replace(
        call, inputs=call.inputs | {ROUTING: again.ctx.router.experts_BTK}, outputs=got.outputs, gradients=gradients
    )


def _forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """A context for a rerun. A kernel that rounds at random must find the generators as it left them."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _kept(replayed: ReplayResult) -> ReplayResult:
    """The replay on the host, with copies of its inputs, since the update will change a block's weights."""
    inputs = {name: copy_as_laid_out(tensor) for name, tensor in replayed.call.inputs.items()}
    return replace(replayed, call=replace(replayed.call, inputs=inputs)).to(HOST)


def _is_far_inside_fp16(replayed: ReplayResult) -> bool:
    call, reference = replayed.call, replayed.reference
    groups = (call.inputs, call.output_gradients, reference.outputs, reference.gradients)
    return all(largest(t) < _SAFE_IN_FP16 for group in groups for t in group.values() if t.is_floating_point())

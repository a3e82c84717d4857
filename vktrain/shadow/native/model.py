"""The checks of the whole model. `step`: the wiring between blocks, from the raw batch to each gradient.

`evaluation`: the forward pass with gradients off, for which a backend may have other kernels.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vktrain.backend.quantization import RECIPES
from vktrain.data.layout import MicroBatch
from vktrain.distributed.shard import is_sharded
from vktrain.model.decoder import Decoder
from vktrain.model.spec import ComputeContext, split_parameter_name
from vktrain.numerics.call import HOST, Tensors
from vktrain.numerics.call_site import CallSite, replay_trusted, routing_call
from vktrain.numerics.contract import load_contract
from vktrain.numerics.messages import TOKENS
from vktrain.numerics.metrics import measure, measure_gradients
from vktrain.numerics.products import ProductRecorder, rightful_error
from vktrain.numerics.reference_step import ReferenceStep, chunks_of
from vktrain.numerics.routing import ROUTER_LOGITS, ROUTING
from vktrain.record.schema import Direction, ErrorMetrics, Observation
from vktrain.shadow.native.check import Check, Round, watch_products
from vktrain.shadow.native.context import ShadowContext


@dataclass
class _Pass:
    """What the model was given and gave in one micro-batch."""

    ids_BT: Tensor
    targets_BT: Tensor
    logprobs_BT: Tensor
    gradient_BT: Tensor


class StepCheck(Check):
    """Compares every micro-batch's tokens and token weights with the batch's, and takes one through the reference.

    So only the comparison of token ids grows with the batch.
    """

    def __init__(self, context: ShadowContext) -> None:
        super().__init__(context)
        #: Holds "model" if its replay did not fit in memory.
        self.not_run: list[str] = []
        self._passes: list[_Pass] = []
        self._rows: Tensors = {}
        self._gradients: Tensors = {}
        self._products: dict[str, ProductRecorder] = {}
        self._errors_device = context.errors_device() if context.config.recipe else HOST
        self._lacks_errors = False
        self._routing: dict[str, Tensors] = {}
        #: By routed layer, the `token_weights` that each pass has given it.
        self._token_weights: dict[str, list[Tensor]] = {}

    def before_step(self, due: Round, hooks: ExitStack) -> None:
        engine = self.context.engine

        def note_pass(model: nn.Module, inputs: tuple[Tensor, ...], logprobs_BT: Tensor) -> None:
            seen = _Pass(inputs[0], inputs[1], logprobs_BT.detach().clone(), torch.zeros_like(logprobs_BT))
            if len(self._passes) == due.micro_batch:
                self._routing = _routing_of(engine.model)
            self._passes.append(seen)
            logprobs_BT.register_hook(lambda gradient: setattr(seen, "gradient_BT", gradient.clone()))

        def note_gradient(name: str, gradient: Tensor) -> None:
            if len(self._passes) == due.micro_batch + 1:
                with self.context.clock.charge("replay"):
                    self._gradients[name] = self._gradients.get(name, 0) + self._sampled(name, gradient).float()

        def note_weights(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            given = inputs[layer.spec.arguments.index("token_weights")]
            self._token_weights.setdefault(layer.spec.name, []).append(given)

        hooks.enter_context(engine.model.register_forward_hook(note_pass))
        for layer in (layer for layer in engine.model.routers if layer in due.blocks):
            hooks.enter_context(engine.model.blocks[layer].register_forward_pre_hook(note_weights))
        if due.wiring:
            self._rows = self._choose_rows(due)
            hooks.enter_context(engine.watch_own_gradients(note_gradient))
            self._record_errors(due, hooks)

    def before_update(self, due: Round, loss: Tensor) -> list[Observation]:
        context, rows = self.context, self.context.layout.rows
        (own,) = chunks_of(due.step.batch, len(due.step.batch.windows_BW), context.world, HOST) or [_no_rows(due)]
        scale = context.engine.optimizer.loss_scale.item()
        observations = list(filter(load_contract().exceeded_by, self._check_inputs(own, loss, scale)))
        if due.wiring:
            # Rows beyond the rank's own are padding, whatever their tokens.
            live, mine = self._passes[due.micro_batch], own.map(lambda t: t[due.micro_batch * rows :][:rows])
            count = len(mine.ids_BT)
            batch = MicroBatch(
                torch.cat((mine.ids_BT, live.ids_BT[count:].cpu())),
                torch.cat((mine.targets_BT, live.targets_BT[count:].cpu())),
                F.pad(mine.weights_BT, (0, 0, 0, rows - count)),
            )
            fits = context.fits_whole_pass(self._lacks_errors)
            found = self._check_wiring(batch, live.logprobs_BT, scale) if fits else []
            observations, self.not_run = observations + found, [] if found else ["model"]
        return observations

    def forget(self) -> None:
        self._passes, self._rows, self._gradients, self.not_run = [], {}, {}, []
        self._products, self._lacks_errors, self._routing, self._token_weights = {}, False, {}, {}

    def _record_errors(self, due: Round, hooks: ExitStack) -> None:
        """Records what quantizing has changed in each linear's products. The replay adds that to its own."""
        context, device = self.context, self._errors_device
        self._lacks_errors = device is None
        for name, block in context.engine.model.blocks.items():
            if block.linears and device:
                self._products[name] = recorder = ProductRecorder(
                    CallSite(context.config.model, context.precision, name),
                    (context.layout.rows, context.config.seq_len),
                    device,
                    keep_gradient=lambda key, error, spec=block.spec: self._sampled(spec.parameter(key), error),  # type: ignore[misc]
                    error_of=partial(
                        rightful_error, recipe=RECIPES[context.config.precision], formats=context.backend.formats
                    ),
                )
                watch_products(context, block, due, recorder, hooks, lambda: setattr(self, "_lacks_errors", True))

    def _check_inputs(self, own: MicroBatch, loss: Tensor, scale: float) -> list[Observation]:
        ids, targets, logprobs, gradient = (
            torch.cat(parts).cpu() for parts in zip(*(vars(p).values() for p in self._passes), strict=True)
        )
        count = len(own.ids_BT)
        is_right = torch.equal(ids[:count], own.ids_BT) and torch.equal(targets[:count], own.targets_BT)
        weights = F.pad(own.weights_BT, (0, 0, 0, len(ids) - count))
        total = -self.context.world.sum((logprobs.double() * weights).sum())
        scaled = weights * scale
        return [
            *(
                _of_model(
                    "backward",
                    f"weight of the tokens in the balancing loss of {layer}",
                    measure(torch.cat(given).cpu(), scaled, scaled),
                )
                for layer, given in self._token_weights.items()
            ),
            _of_model("forward", TOKENS, ErrorMetrics("measured" if is_right else "broken")),
            _of_model("forward", "sum of the tokens' losses", measure(loss.cpu(), total, total.float())),
            _of_model(
                "backward", "weight of the tokens in the loss", measure(gradient, weights * -scale, weights * -scale)
            ),
        ]

    def _check_wiring(self, batch: MicroBatch, logprobs_BT: Tensor, scale: float) -> list[Observation]:
        context = self.context
        for block, recorder in self._products.items():
            for key, error in recorder.gradient_errors.items():
                name = context.engine.model.spec.blocks[block].parameter(key)
                self._gradients[name] = self._gradients.get(name, 0) - error.to(context.device)
        reference, control = context.reference_and_control()
        if control.dtype == torch.float32 and not context.declares_formats:
            # FP32 against FP32 is several times quicker, and FP64 is asked only about what exceeds a limit.
            quick = ComputeContext(reference.ops, reference.config, torch.float32)
            observations = self._compare(batch, logprobs_BT, scale, [quick])
            exceeded = any(context.world.gather(any(map(load_contract().exceeded_by, observations))))
            if not exceeded or reference.dtype == torch.float32:
                return observations
        return self._compare(batch, logprobs_BT, scale, [reference, control])

    def _compare(
        self, batch: MicroBatch, logprobs_BT: Tensor, scale: float, sides: Iterable[ComputeContext]
    ) -> list[Observation]:
        context, rows = self.context, self.context.rows
        chunks = [
            MicroBatch(*parts)
            for parts in zip(*(t.to(context.device).split(rows) for t in vars(batch).values()), strict=True)
        ]
        gradients, logprobs, paged = [], [], context.paged()
        recorded = self._routing | {block: recorder.errors for block, recorder in self._products.items()}
        for ctx in sides:
            step = ReferenceStep(ctx, context.engine.weights(), context.device, paged, recorded)
            try:
                with context.backend.full_precision():
                    gradients.append({name: self._sampled(name, g) for name, g in step.gradients(chunks, scale)})
            except torch.OutOfMemoryError:
                # The other ranks would wait for this one to gather the weights.
                if context.world.size > 1 and is_sharded(context.engine.masters()):
                    raise
                return []
            logprobs.append(torch.cat(step.logprobs).cpu().double())
        triples = [
            (self._gradients.get(name, torch.zeros_like(right)), right, gradients[-1][name])
            for name, right in gradients[0].items()
        ]
        observations = [
            Observation("step", None, "backward", *split_parameter_name(name), figures)
            for name, figures in zip(
                gradients[0], measure_gradients(triples, context.engine.model.ctx.dtype), strict=True
            )
        ]
        # Errors of either sign cancel in a loss, by an amount that is chance. So the control's error is taken
        # as that of a typical token.
        got, right, miss = (
            (t * batch.weights_BT).sum() for t in (-logprobs_BT.cpu(), -logprobs[0], (logprobs[-1] - logprobs[0]).abs())
        )
        # Over a few tokens that too is chance, so one of them is credited with a whole rounding.
        miss += torch.finfo(context.engine.model.ctx.dtype).eps * right / batch.weights_BT.count_nonzero().clamp(min=1)
        return [_of_model("forward", "loss", measure(got, right, (right + miss).float())), *observations]

    def _choose_rows(self, due: Round) -> Tensors:
        """For each large matrix, the rows of its gradient that are compared."""
        spec, chosen = self.context.engine.model.spec, {}
        for name, shape in spec.parameter_shapes.items():
            stride = math.ceil(math.prod(shape) / load_contract().sampling.replay_elements)
            if stride > 1 and len(shape) > 1:
                # A longer stride would keep to some of the experts in a stack.
                stride = min(stride, *(rows for rows, _ in spec.parameters[name].matrices))
                rows = torch.arange((shape[0] - 1 - due.number) % stride, shape[0], stride)
                if shape[0] == spec.config.vocab_size:
                    # Most of an embedding's rows have no gradient.
                    present = due.step.micro_batches[due.micro_batch].ids_BT.flatten()[: len(rows)]
                    rows = torch.cat((rows, present.cpu())).unique()
                chosen[name] = rows.to(self.context.backend.device)
        return chosen

    def _sampled(self, name: str, gradient: Tensor) -> Tensor:
        rows = self._rows.get(name)
        return (gradient if rows is None else gradient.index_select(0, rows.to(gradient.device))).to(
            self.context.device
        )


def _of_model(direction: Direction, tensor: str, figures: ErrorMetrics) -> Observation:
    return Observation("step", None, direction, "model", tensor, figures)


def _routing_of(model: Decoder) -> dict[str, Tensors]:
    """By layer, the routing of the model's last pass."""
    return {name: {ROUTING: router.experts_BTK} for name, router in model.routers.items()}


def _no_rows(due: Round) -> MicroBatch:
    return due.step.micro_batches[0].map(lambda tensor: tensor[:0].cpu())


@torch.no_grad()
def check_evaluation(context: ShadowContext) -> list[Observation]:
    """Scores a few of the evaluation windows again, other ones on each rank."""
    eval_windows_NW, count = context.eval_windows_NW, load_contract().sampling.evaluation_windows
    rows = (context.world.rank * count + np.arange(min(count, context.rows))) % len(eval_windows_NW)
    windows_BW = torch.from_numpy(eval_windows_NW[rows])
    ids_BT, targets_BT = windows_BW[:, :-1].contiguous(), windows_BW[:, 1:].contiguous()
    got = context.engine.model(ids_BT.to(context.backend.device), targets_BT.to(context.backend.device))
    sides = [
        ReferenceStep(ctx, context.engine.weights(), context.device, True, _routing_of(context.engine.model))
        for ctx in context.reference_and_control()
    ]
    with context.backend.full_precision():
        reference, control = (side.forward(ids_BT, targets_BT.to(context.device)).cpu() for side in sides)
    figures = measure(got.cpu(), reference, control)
    observations = [Observation("evaluation", None, "forward", "model", "scoring of evaluation windows", figures)]
    for name, router in context.engine.model.routers.items():
        site = CallSite(context.config.model, context.precision, name)
        chosen = replay_trusted(*routing_call(site, router.logits_BTE.cpu(), router.experts_BTK.cpu()), lambda *_: None)
        observations += [replace(seen, check="evaluation", op=None) for seen in chosen.observations() if seen.says]
        figures = measure(router.logits_BTE.cpu(), *(side.router_logits[name].cpu() for side in sides))
        observations.append(Observation("evaluation", None, "forward", name, ROUTER_LOGITS, figures))
    return observations

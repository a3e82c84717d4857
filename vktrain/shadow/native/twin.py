"""A free-running FP32 copy with the same weights, batches and schedule: what the errors add up to."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vktrain.config.parse import parse_as
from vktrain.engine.evaluate import window_losses
from vktrain.engine.observer import Observer, State, Step
from vktrain.errors import VktrainError
from vktrain.model.spec import ComputeContext
from vktrain.numerics.ops import ReferenceOps
from vktrain.numerics.reference_step import ReferenceStep, chunks_of, weighted_sum
from vktrain.numerics.statistics import paired, trajectory
from vktrain.optim.protocol import ReferenceRule, Update, clip_factor
from vktrain.record.schema import Evaluation, Summary, TwinEvaluation, TwinSummary
from vktrain.shadow.native.context import ShadowContext

log = logging.getLogger(__name__)

_ROUTING_DIFFERS = "twin_routing_differs"


class Twin(Observer):
    """The FP32 twin. It never uses the engine: it sums gradients on the host, and updates by the reference rule."""

    state_key = "twin"
    #: Scores the candidate at a step, for a twin that ends before it does.
    evaluate_candidate: Callable[[int], list[float]]

    def __init__(self, context: ShadowContext, initial_weights: Mapping[str, Tensor]) -> None:
        config = context.config
        self.evaluation: TwinEvaluation | None = None
        self._context = context
        self._last_step = min(config.shadow.twin_steps or config.steps, config.steps)
        self._ctx = ComputeContext(ReferenceOps(), config.model, torch.float32)
        needed, free = _bytes_needed(context), context.free_bytes()
        if free is not None and needed > free:
            raise VktrainError(
                f"the twin needs {needed / 2**30:.1f} GiB on {context.device}, and {free / 2**30:.1f} GiB are free.\n"
                "Use shadow=step, and let `vktrain twin` train the reference as a run of its own."
            )
        flops = context.engine.model.spec.flops_per_token(config.seq_len) * config.tokens_per_step * self._last_step
        log.info(
            "the FP32 twin trains %d steps on %s: %.3g TFLOP in all, %.0f MiB a rank (shadow.twin_steps cuts it short)",
            *(self._last_step, context.device, flops / 1e12, needed / 2**20),
        )
        self._weights = {name: weight.to(context.device) for name, weight in initial_weights.items()}
        self._state = {
            name: {key: torch.zeros_like(weight) for key in self._rule(name).state_names}
            for name, weight in self._weights.items()
        }
        self._curve: list[tuple[float, float]] = []
        self._unread: dict[int, dict[str, float]] = {}
        #: The run's routing in this step's first pass, and for each step the share of it that the twin's differed in.
        self._routing: dict[str, Tensor] = {}
        self._routing_differs: list[float] = []
        self._hooks = ExitStack()

    def before_step(self, step: Step) -> None:
        model, self._routing = self._context.engine.model, {}

        def note(*arguments: object) -> None:
            self._routing = self._routing or {name: router.experts_BTK for name, router in model.routers.items()}

        if model.routers:
            self._hooks.enter_context(model.register_forward_hook(note))

    def before_update(self, step: Step, loss: Tensor) -> None:
        self._hooks.close()

    def after_step(self, step: Step, loss: Tensor, update: Update) -> None:
        if step.number <= self._last_step:
            with self._context.clock.pause_for("twin"), self._context.backend.full_precision():
                self._unread[step.number] = self._train(step)
            if step.number == self._last_step < self._context.config.steps:
                self._score(step.number, self.evaluate_candidate(step.number))

    def annotate(self, row: dict[str, Any]) -> None:
        """Adds the twin's loss to a step's metrics."""
        if row["step"] in self._unread:
            row |= self._unread.pop(row["step"])
            self._routing_differs += [row[_ROUTING_DIFFERS]] if _ROUTING_DIFFERS in row else []
            self._curve.append((row["loss"], row["twin_loss"]))

    def on_evaluation(self, evaluation: Evaluation) -> Evaluation:
        if all(map(math.isfinite, evaluation.losses)):
            self._score(evaluation.step, evaluation.losses)
        return replace(evaluation, twin=self.evaluation)

    def window_losses(self, step: int) -> list[float] | None:
        """The twin's loss on each evaluation window, unless it stopped before `step`."""
        context = self._context
        if step > self._last_step:
            return None
        with context.clock.pause_for("evaluation"), context.backend.full_precision():
            model = ReferenceStep(self._ctx, self._weights, context.device, paged=False)
            return window_losses(model.forward, context.eval_windows_NW, context.rows, context.device, context.world)

    def _score(self, step: int, candidate_losses: Sequence[float]) -> None:
        """Evaluates the twin beside the candidate, unless it stopped before `step`."""
        if losses := self.window_losses(step):
            self.evaluation = TwinEvaluation(step, tuple(candidate_losses), tuple(losses))

    def summarize(self, summary: Summary, caveats: Sequence[str]) -> Summary:
        if not self._curve:
            return summary
        curves = trajectory(*np.array(self._curve, np.float64).T)
        scored = self.evaluation
        pair = paired(scored.losses, scored.twin_losses) if scored else None  # type: ignore[arg-type]
        twin = TwinSummary(
            steps=curves.points,
            mean_gap=curves.mean_gap,
            max_gap=curves.max_gap,
            eval_loss=float(np.array(scored.twin_losses, np.float64).mean()) if scored else None,
            windows=pair.windows if pair else 0,
            difference=pair.difference if pair else None,
            se=pair.se if pair else None,
            seconds=self._context.clock.read("twin"),
            routing_differs=float(np.mean(self._routing_differs)) if self._routing_differs else None,
        )
        return replace(summary, shadow=replace(summary.shadow, pearson=curves.pearson, twin=twin))

    def state(self) -> State:
        state = {f"{name}/{key}": tensor for name, own in self._state.items() for key, tensor in own.items()}
        values = {"curve": self._curve, "evaluation": self.evaluation, "routing_differs": self._routing_differs}
        return State(self._weights | state, values)

    def restore(self, values: dict[str, Any]) -> None:
        self._curve, self._routing_differs = values["curve"], values.get("routing_differs", [])
        if values["evaluation"] and values["evaluation"]["step"] == self._last_step:
            self.evaluation = parse_as(TwinEvaluation, values["evaluation"])

    @cached_property
    def _paged(self) -> bool:
        return self._context.paged()

    def _train(self, step: Step) -> dict[str, float]:
        """Trains one step, and returns the twin's columns of its metrics."""
        context, config = self._context, self._context.config.optimizer
        chunks = chunks_of(step.batch, context.rows, context.world, context.device)
        model = ReferenceStep(self._ctx, self._weights, context.device, self._paged)
        own, logprobs = dict[str, Tensor](), []
        # Paged, the activations between blocks are kept for all the chunks that go through together.
        for group in [[chunk] for chunk in chunks] if self._paged and chunks else [chunks]:
            own |= {name: own[name] + term if name in own else term for name, term in model.gradients(group)}
            logprobs += model.logprobs
        # One collective for all parameters: its latency, not its size, is what a small model pays.
        flat = context.world.sum(torch.cat([gradient.flatten() for gradient in own.values()]))
        gradients = dict(zip(own, flat.split([gradient.numel() for gradient in own.values()]), strict=True))
        # Row by row, since the bits of a whole-tensor sum depend on the number of threads.
        squares = [(g * g).view(-1, own[name].shape[-1:].numel()).sum(1).cpu().numpy() for name, g in gradients.items()]
        flat *= clip_factor(config, math.sqrt(np.concatenate(squares).sum(dtype=np.float64)))
        for name, weight in self._weights.items():
            rule, state = self._rule(name, step.number, step.lr), self._state[name]
            self._weights[name], *new = rule.apply(weight, gradients[name].view_as(weight), list(state.values()))
            state.update(zip(rule.state_names, new, strict=True))
        columns = {"twin_loss": -weighted_sum(logprobs, chunks, context.world)}
        return columns | ({_ROUTING_DIFFERS: self._share_of_other_picks(model.routing)} if self._routing else {})

    def _share_of_other_picks(self, own: Mapping[str, Tensor]) -> float:
        """The share of the twin's picks in all ranks' first sequences that the run did not make. A collective."""
        counts = torch.zeros(2, dtype=torch.float64)
        for layer, experts_BTK in own.items():
            theirs_BTK = self._routing[layer][: len(experts_BTK)].to(experts_BTK.device)
            is_other_BTK = (experts_BTK[..., None] != theirs_BTK[..., None, :]).all(-1)
            counts += torch.tensor([int(is_other_BTK.sum()), is_other_BTK.numel()])
        return float(torch.div(*self._context.world.sum(counts)))

    def _rule(self, name: str, count: int = 1, lr: float = 0.0) -> ReferenceRule:
        config, optimizer = self._context.config, self._context.engine.optimizer
        return optimizer.reference_rule(config, name, self._weights[name].shape, count, lr)


def _bytes_needed(context: ShadowContext) -> int:
    """The twin's weights, two copies of its gradient, and its optimizer's state."""
    rule = partial(context.engine.optimizer.reference_rule, context.config, count=1, lr=0)
    shapes = context.engine.model.spec.parameter_shapes
    return sum(4 * math.prod(shape) * (3 + len(rule(name, shape).state_names)) for name, shape in shapes.items())

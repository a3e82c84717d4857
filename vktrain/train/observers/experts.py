"""Counts the picks of each expert on the device, and adds the load to each step's metrics."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.engine.observer import Observer, State, Step
from vktrain.model.routing import count_picks
from vktrain.optim.protocol import Update
from vktrain.record.schema import Summary
from vktrain.shadow.native.context import ShadowContext
from vktrain.train.observers.metrics import MetricsRow

# The metrics hold no more loads than this for each step, on average.
_LOADS_PER_STEP = 256


class ExpertLoadMeter(Observer):
    """An expert's load is its picks over the mean of its layer's experts. Tokens with no weight are left out."""

    state_key = "expert_load"

    def __init__(self, context: ShadowContext) -> None:
        self._context, self._hooks, self._layers = context, ExitStack(), list(context.engine.model.routers)
        self._picks_LE = torch.zeros(0)
        self._unread: dict[int, Callable[[], Tensor]] = {}
        self._latest: dict[str, tuple[float, ...]] = {}

    def before_step(self, step: Step) -> None:
        model, count = self._context.engine.model, self._context.config.model.experts
        self._picks_LE = torch.zeros(len(self._layers), count, device=self._context.backend.device)

        def add(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            experts_LTK = torch.stack([router.experts_BTK.flatten(0, 1) for router in model.routers.values()])
            counted_LTK = torch.where(inputs[2].view(-1, 1) != 0, experts_LTK, count)
            self._picks_LE += count_picks(counted_LTK, count + 1)[:, :count]

        self._hooks.enter_context(model.register_forward_hook(add))

    def before_update(self, step: Step, loss: Tensor) -> None:
        self._hooks.close()

    def after_step(self, step: Step, loss: Tensor, update: Update) -> None:
        self._unread[step.number] = self._context.backend.download(self._context.world.sum_on_device(self._picks_LE))

    def annotate(self, row: MetricsRow) -> None:
        if (download := self._unread.pop(row["step"], None)) is None:
            return
        picks_LE = download().double()
        loads_LE = (picks_LE / picks_LE.mean(1, keepdim=True).clamp(min=1e-30)).round(decimals=3)
        self._latest = dict(zip(self._layers, map(tuple, loads_LE.tolist()), strict=True))
        row |= {"expert_load_max": loads_LE.max().item(), "idle_experts": int((picks_LE == 0).sum())}
        every = math.ceil(loads_LE.numel() / _LOADS_PER_STEP)
        if row["step"] % every == 0 or row["step"] == self._context.config.last_step:
            row["expert_load"] = self._latest

    def summarize(self, summary: Summary, caveats: Sequence[str]) -> Summary:
        return replace(summary, expert_load=self._latest)

    def state(self) -> State:
        return State(values={"latest": self._latest})

    def restore(self, values: dict[str, Any]) -> None:
        self._latest = {layer: tuple(values["latest"][layer]) for layer in self._layers if layer in values["latest"]}

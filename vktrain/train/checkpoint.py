"""Saves and restores the run: one safetensors file for each part, in a sealed folder named by its step."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from vktrain.engine.optimizer import Update
from vktrain.errors import VktrainError
from vktrain.record.files import NewerFormatError
from vktrain.record.sealed import SealedFormat
from vktrain.train.loop import Observer, Step
from vktrain.train.state import Stateful

log = logging.getLogger(__name__)

_FORMAT = SealedFormat("checkpoint", version=1)


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def latest(self) -> int:
        """The step of the newest whole checkpoint, or 0. Damaged ones are set aside, never deleted."""
        for step in reversed(self.steps()):
            try:
                _FORMAT.read(self.path(step))
            except NewerFormatError:
                raise
            except VktrainError as error:
                aside = self.path(step).rename(self.folder / f"damaged-step-{step:08d}-{time.time_ns()}")
                log.warning("%s It is kept as %s, and passed over.", error, aside)
            else:
                return step
        return 0

    def save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        with _FORMAT.write(self.path(step)) as draft:
            draft.values.update(step=step, parts={})
            for name, part in parts.items():
                state = part.state()
                draft.values["parts"][name] = state.values
                if state.tensors:
                    tensors = {key: tensor.cpu().contiguous() for key, tensor in state.tensors.items()}
                    save_file(tensors, draft.folder / f"{name}.safetensors")
        for old in self.steps()[: -self.keep]:
            shutil.rmtree(self.path(old))

    def load(self, step: int, parts: Mapping[str, Stateful]) -> None:
        """A part that the checkpoint lacks, such as a shadow that was off, starts afresh."""
        for name, values in _FORMAT.read(self.path(step)).values["parts"].items():
            parts[name].restore(values)
            if tensors := parts[name].state().tensors:
                with safe_open(self.path(step) / f"{name}.safetensors", "pt") as file:
                    for key, tensor in tensors.items():
                        tensor.copy_(file.get_tensor(key))


class Every(Observer):
    """Calls `action` with the step's number after every `interval` steps."""

    def __init__(self, interval: int, action: Callable[[int], None]) -> None:
        self._interval, self._action = interval, action

    def after_step(self, step: Step, loss: Tensor, update: Update) -> None:
        if step.number % self._interval == 0:
            self._action(step.number)

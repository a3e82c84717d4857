"""`reduce`: the engine's sum over ranks against an independent one. `replicas`: do the ranks still agree?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from vktrain.engine.optimizer import Update
from vktrain.engine.world import World
from vktrain.model.weights import weights_sha256
from vktrain.shadow.checks.base import Check, place_of, within
from vktrain.shadow.figures import Figures, Observation, measure
from vktrain.shadow.setting import Setting
from vktrain.train.loop import Step


class ReduceCheck(Check):
    name = "reduce"
    share = 0.05

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._own: dict[str, Tensor] = {}

    def before_step(self, step: Step, parts: Sequence[str], hooks: ExitStack) -> None:
        engine = self.setting.engine
        self._own = {
            name: torch.zeros(w.shape, dtype=torch.float64) for name, w in within(parts, engine.weights()).items()
        }
        hooks.enter_context(engine.watch_own_gradients(self._add))

    def before_update(self, step: Step, parts: Sequence[str], loss: Tensor) -> list[Observation]:
        reduced = self.setting.engine.gradients()
        return [reduced_observation(name, reduced[name], own, self.setting.world) for name, own in self._own.items()]

    def forget(self) -> None:
        self._own = {}

    def _add(self, name: str, gradient: Tensor) -> None:
        if name in self._own:
            with self.setting.clock.pause_for(self.name):
                self._own[name] += gradient.cpu()


class ReplicasCheck(Check):
    name = "replicas"
    share = 0.02

    def after_step(self, step: Step, parts: Sequence[str], update: Update) -> list[Observation]:
        weights = self.setting.engine.weights()
        return replica_observations({part: within([part], weights) for part in parts}, self.setting.world)


def reduced_observation(name: str, reduced: Tensor, own: Tensor, world: World) -> Observation:
    """`own` is this rank's term of the sum, in FP64."""
    control = world.sum(own.float()).to(reduced.dtype)
    return Observation("reduce", None, "backward", *place_of(name), measure(reduced.cpu(), world.sum(own), control))


def replica_observations(parts: Mapping[str, Mapping[str, Tensor]], world: World) -> list[Observation]:
    """This rank is at fault where it differs from the majority. In a tie, the lowest rank is believed."""
    hashes = world.gather({part: weights_sha256(weights) for part, weights in parts.items()})
    observations = []
    for part in parts:
        usual, _ = Counter(rank[part] for rank in hashes).most_common(1)[0]
        figures = Figures("measured" if hashes[world.rank][part] == usual else "broken")
        observations.append(Observation("replicas", None, None, part, "weights", figures))
    return observations

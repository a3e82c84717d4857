"""Tokens per second of real training steps: the run's own data path, model, engine and optimizer."""

import itertools
import statistics
import time
from dataclasses import dataclass

from vktrain.config import Config
from vktrain.engine.world import World
from vktrain.model.shapes import flops_per_token
from vktrain.plan import make_plan
from vktrain.train.clock import Clock
from vktrain.train.loop import train
from vktrain.train.metrics import Metrics
from vktrain.trainee import assemble, warm_up

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Speed:
    backend: str
    precision: str
    compiled: bool
    world_size: int
    #: The median of the rounds, then the slowest and the fastest.
    tokens_per_s: float
    tokens_per_s_min: float
    tokens_per_s_max: float
    mfu: float | None
    peak_memory_bytes: int | None
    warm_up_s: float


class Bench:
    """A warmed-up trainer whose steps can be timed."""

    def __init__(self, config: Config, world: World) -> None:
        with world.together():
            self.plan = make_plan(config)
        self._world, self._trainee = world, assemble(self.plan, world)
        self._metrics = Metrics(self.plan.backend, Clock(self.plan.backend.synchronize), [])
        began = time.perf_counter()
        warm_up(self._trainee, self.plan, world)
        self.time(WARM_UP_STEPS)
        self.warm_up_s = time.perf_counter() - began

    def time(self, steps: int) -> float:
        """Trains `steps` steps, and returns the slowest rank's tokens per second."""
        config, began = self.plan.config, time.perf_counter()
        # The schedule ends at config.steps, so a longer benchmark goes round again.
        first = self._metrics.step % config.steps + 1
        laps = itertools.chain([first], itertools.repeat(1))
        work = itertools.chain.from_iterable(self._trainee.feed.steps(start, config.steps) for start in laps)
        train(self._trainee.engine, itertools.islice(work, steps), [self._metrics])
        self._metrics.flush()
        self.plan.backend.synchronize()
        return steps * config.tokens_per_step / max(self._world.gather(time.perf_counter() - began))


def measure_speed(config: Config, world: World, rounds: int, steps_per_round: int) -> Speed:
    bench = Bench(config, world)
    rates = [bench.time(steps_per_round) for _ in range(rounds)]
    plan, rate = bench.plan, statistics.median(rates)
    peak_flops, memory = plan.backend.peak_flops(plan.precision), plan.backend.memory()
    return Speed(
        backend=plan.backend.name,
        precision=plan.precision,
        compiled=bool(plan.config.compile),
        world_size=world.size,
        tokens_per_s=rate,
        tokens_per_s_min=min(rates),
        tokens_per_s_max=max(rates),
        mfu=peak_flops and rate * flops_per_token(config.model, config.seq_len) / (peak_flops * world.size),
        peak_memory_bytes=max(world.gather(memory.peak_bytes)) if memory else None,
        warm_up_s=bench.warm_up_s,
    )

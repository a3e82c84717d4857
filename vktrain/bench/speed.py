"""One row of `vktrain bench`: the speed of real training steps, where their time goes, and whether they were right."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vktrain.backend import Backend
from vktrain.backend.formats import DTYPES
from vktrain.config.schema import Config, ShadowConfig
from vktrain.distributed.world import World
from vktrain.engine.clock import Clock
from vktrain.engine.observer import Observer, Step
from vktrain.model.families import model_spec
from vktrain.model.spec import ModelSpec, split_parameter_name
from vktrain.numerics.contract import load_contract
from vktrain.optim.protocol import Update
from vktrain.record.directory import RunDirectory
from vktrain.record.schema import ShadowSummary, Verdict
from vktrain.shadow.native.observer import ShadowObserver
from vktrain.train.build import Plan, build_components, make_plan
from vktrain.train.loop import train
from vktrain.train.observers.metrics import MetricsReader

WARM_UP_STEPS = 2
# The recipe's length decides `compile=auto`, but must not end the benchmark.
_ENDLESS = 10**9
_MATMUL_SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A matmul that takes this long has reached the device's rate.
_MATMUL_SECONDS = 0.02
_MATMUL_TRIES = 5
PHASES = ("data", "forward", "backward", "reduce", "update")


class Bench:
    """A warmed-up trainer whose steps can be timed: the run's own data path, model, engine and optimizer."""

    def __init__(self, config: Config, world: World) -> None:
        with world.propagate_errors():
            plan = make_plan(config)
        endless = replace(plan.config, steps=_ENDLESS, shadow=replace(config.shadow, mode="off"))
        self.components, self._world = build_components(replace(plan, config=endless), world), world
        self.plan = self.components.plan
        self._metrics = MetricsReader(plan.backend, self.components.clock, [])
        began = time.perf_counter()
        self.components.warm_up()
        plan.backend.synchronize()
        #: The seconds of the first pass, which compiles the layers.
        self.compile_s = time.perf_counter() - began if plan.config.compile else None
        self.time(WARM_UP_STEPS)

    def time(self, steps: int, observers: Sequence[Observer] = ()) -> float:
        """Trains `steps` steps, and returns the slowest rank's tokens per second."""
        components, done, began = self.components, self._metrics.step, time.perf_counter()
        observers = [*([components.injection] if components.injection else []), *observers, self._metrics]
        train(components.engine, components.loader.steps(done + 1, done + steps), observers)
        self._metrics.flush()
        self.plan.backend.synchronize()
        return steps * self.plan.config.tokens_per_step / max(self._world.gather(time.perf_counter() - began))

    @contextmanager
    def shadow(self) -> Iterator[ShadowObserver]:
        """A shadow with the default schedule, to give to `time`. It keeps no records."""
        config = self.plan.config
        shadow = ShadowConfig("step", device=config.shadow.device, paged=config.shadow.paged)
        context = replace(self.components.shadow_context, config=replace(config, shadow=shadow))
        with tempfile.TemporaryDirectory() as scratch:
            yield ShadowObserver(context, RunDirectory(Path(scratch)), self._metrics.step)

    def until_verdict(self, shadow: ShadowObserver) -> int:
        """Trains two steps under the shadow, or more if that is inconclusive, and returns how many."""
        before = self._metrics.step
        for _ in range(load_contract().sampling.bench_steps):
            self.time(1, [shadow])
            summary = shadow.summary()
            if summary.verdict == "fail" or (summary.verdict == "pass" and summary.checks > 1):
                break
        return self._metrics.step - before

    def check(self) -> ShadowSummary:
        """The shadow's verdict on the next steps."""
        with self.shadow() as shadow:
            self.until_verdict(shadow)
            return shadow.summary()


@dataclass(frozen=True)
class Method:
    """How a speed is measured."""

    rounds: int
    steps_per_round: int
    #: The chip's peak in FLOP/s, in place of the backend's figure.
    peak_flops: float | None = None
    #: The folder for a trace of one more round.
    traces: Path | None = None


@dataclass(frozen=True)
class Speed:
    backend: str
    precision: str
    engine: str
    compiled: bool
    world_size: int
    #: The median of the rounds, then the slowest and the fastest.
    tokens_per_s: float
    tokens_per_s_min: float
    tokens_per_s_max: float
    mfu: float | None
    mfu_torchtitan: float | None
    #: The one chip's peak that both are shares of, and its precision, which is None for a peak that the user gave.
    peak_flops: float | None
    peak_precision: str | None
    attention: str | None
    #: The model's FLOP/s over that of one large matmul on the same devices.
    matmul_share: float
    peak_memory_bytes: int | None
    compile_s: float | None
    step_s: dict[str, float]
    verdict: Verdict
    reason: str
    trace: str | None


def measure_speed(config: Config, world: World, method: Method) -> Speed:
    bench = Bench(config, world)
    plan, steps = bench.plan, method.steps_per_round
    rates = [bench.time(steps) for _ in range(method.rounds)]
    # Before the shadow and the large matmul raise it.
    memory = plan.backend.memory()
    rate = statistics.median(rates)
    flops = rate * model_spec(plan.config.model).flops_per_token(config.seq_len)
    step_s = seconds_by_phase(bench, steps)
    trace = _trace(bench, steps, method.traces, world) if method.traces else None
    shadow = bench.check()
    return Speed(
        backend=plan.backend.name,
        precision=plan.config.precision,
        engine=config.engine.name,
        compiled=bool(plan.config.compile),
        world_size=world.size,
        tokens_per_s=rate,
        tokens_per_s_min=min(rates),
        tokens_per_s_max=max(rates),
        **utilization(plan, rate / world.size, method.peak_flops),
        attention=plan.attention_kernel(),
        matmul_share=flops / sum(world.gather(matmul_rate(plan.backend, DTYPES[plan.precision]))),
        peak_memory_bytes=max(world.gather(memory.peak_bytes)) if memory else None,
        compile_s=bench.compile_s,
        step_s=step_s,
        verdict=shadow.verdict,
        reason=shadow.reason,
        trace=trace,
    )


def utilization(plan: Plan, tokens_per_s: float, given_peak: float | None = None) -> dict[str, Any]:
    """One chip's MFU by both formulas, and its peak. For an 8-bit recipe that is the peak of the rest of the model."""
    spec, seq_len = model_spec(plan.config.model), plan.config.seq_len
    peak = given_peak or plan.backend.peak_flops(plan.precision)
    return {
        "mfu": peak and tokens_per_s * spec.flops_per_token(seq_len) / peak,
        "mfu_torchtitan": peak and tokens_per_s * torchtitan_flops_per_token(spec, seq_len) / peak,
        "peak_flops": peak,
        "peak_precision": plan.precision if peak and not given_peak else None,
    }


def torchtitan_flops_per_token(spec: ModelSpec, seq_len: int) -> float:
    """The FLOPs as torchtitan counts them: with the keys that a query cannot see, and with the norms' weights."""
    config, vectors = spec.config, (shape for shape in spec.parameter_shapes.values() if len(shape) == 1)
    for_each_key = 12 * config.layers * config.heads * config.head_dim
    return spec.flops_per_token(1) + for_each_key * (seq_len - 1) + 6 * sum(map(math.prod, vectors))


@torch.no_grad()
def matmul_rate(backend: Backend, dtype: torch.dtype) -> float:
    """The best FLOP/s of the backend's `linear` on square matrices."""
    linear, best = backend.ops().linear, 0.0
    for size in _MATMUL_SIZES:
        # Constant operands draw less power, and would flatter a device that throttles.
        matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(backend.device, dtype)
        seconds = []
        for _ in range(_MATMUL_TRIES):
            backend.synchronize()
            began = time.perf_counter()
            linear(matrix, matrix)
            backend.synchronize()
            seconds.append(time.perf_counter() - began)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > _MATMUL_SECONDS:
            break
    return best


def _trace(bench: Bench, steps: int, folder: Path, world: World) -> str:
    """Writes rank 0's trace of some steps, in the format of chrome://tracing and Perfetto."""
    config = bench.plan.config
    with torch.profiler.profile(record_shapes=True) as profile:
        bench.time(steps)
    name = f"{config.backend.partition(':')[0]}-{config.precision}-{config.engine.name}-{world.size}"
    with world.propagate_errors():
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name}-{time.strftime('%H%M%S')}.trace.json"
        if world.is_main_process:
            profile.export_chrome_trace(str(path))
    return str(path)


def seconds_by_phase(bench: Bench, steps: int) -> dict[str, float]:
    """The seconds of each phase of a step. `reduce` runs from the last gradient to whatever is next."""
    engine, phases = bench.components.engine, _Phases(bench.plan.backend)

    def on_gradient(name: str, gradient: Tensor) -> None:
        if split_parameter_name(name)[0] == engine.model.spec.embedding.name:
            phases.enter("reduce")

    with ExitStack() as hooks:
        hooks.enter_context(engine.model.register_forward_pre_hook(lambda *_: phases.enter("forward"), prepend=True))
        hooks.enter_context(engine.model.register_forward_hook(lambda *_: phases.enter("backward")))
        hooks.enter_context(engine.watch_own_gradients(on_gradient))
        bench.time(1 + steps, [phases])
    return {phase: phases.clock.seconds[phase] / steps for phase in PHASES}


class _Phases(Observer):
    def __init__(self, backend: Backend) -> None:
        self.clock, self._backend, self._is_first_step = Clock(backend.synchronize), backend, True

    def enter(self, phase: str) -> None:
        self._backend.synchronize()
        self.clock.switch(phase)

    def before_step(self, step: Step) -> None:
        self.enter("forward")

    def before_update(self, step: Step, loss: Tensor) -> None:
        self.enter("update")

    def after_step(self, step: Step, loss: Tensor, update: Update) -> None:
        self.enter("data")
        # Only this step waits for its batch. In a run, batches are made ahead.
        if self._is_first_step:
            self._is_first_step = False
            self.clock.seconds.clear()

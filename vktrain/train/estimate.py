"""A run's memory and time on a chip, by arithmetic alone, and the refusal of a run that cannot fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vktrain.backend import ChipSpec
from vktrain.config.schema import Config, EngineConfig
from vktrain.data.layout import BatchLayout
from vktrain.errors import VktrainError, counted, in_bytes
from vktrain.model.families import model_spec
from vktrain.model.memory import estimate_memory, muon_dtype, muon_flops, muon_matrices, optimizer_state_bytes
from vktrain.shadow.native.cost import ReplayCost, replay_cost
from vktrain.train.memory_plan import Devices, layout_of, plan_memory, training_bytes, with_engine

_FP32 = 4
# Assumed: the share of the peak that a training step reaches, and that of FP32's rate.
_UTILIZATION, _FP32_UTILIZATION = 0.45, 0.8
# Assumed of the host: its libraries' memory, the rate of copies to it, and its time for a block and a sampled element.
_LIBRARY_BYTES, _COPY_RATE, _BLOCK_SECONDS, _ELEMENT_SECONDS = 3 << 30, 8e9, 0.15, 1e-7
# Assumed of the host: its time to gather one of Muon's matrices, launch its replay and compute the tiles.
_MATRIX_SECONDS = 0.015


@dataclass(frozen=True)
class Footprint:
    """One rank's peak memory. `fits` is None where the device is unknown."""

    device_bytes: int
    host_bytes: int
    fits: bool | None


@dataclass(frozen=True)
class Timing:
    """Seconds on a chip. The opening replays are what a `pass` needs."""

    step: float
    twin_step: float
    opening_replays: float
    until_covered: float


@dataclass(frozen=True)
class RunEstimate:
    """What a run needs, whichever `shadow.mode` it has."""

    memory_by_shadow_mode: dict[str, Footprint]
    checkpoint_bytes: int
    replay: ReplayCost
    seconds: Timing | None
    #: If it does not fit as it is, the keys that would lower the device's memory.
    advice: str | None


def estimate_run(config: Config, devices: Devices, logits_per_chunk: int, chip: ChipSpec | None) -> RunEstimate:
    """The estimate for each of these devices, with their memory plan. `config.precision` must be resolved."""
    ranks = devices.ranks
    spec, layout = model_spec(config.model), layout_of(config, ranks)
    plans = {mode: plan_memory(_with_mode(config, mode), devices, logits_per_chunk) for mode in ("off", "step", "twin")}
    asked, config = config, plans[config.shadow.mode]
    # Weights and the optimizer's state. Each rank copies its share to the host, and writes it from there.
    stored = _FP32 * spec.parameter_count + optimizer_state_bytes(config)
    footprints = {}
    for mode, planned in plans.items():
        device, downloaded = _watched_bytes(planned, ranks, logits_per_chunk, chip)
        host = max(stored * (2 if mode == "twin" else 1) // ranks, 2 * _FP32 * spec.largest_block)
        host += downloaded + (_FP32 * spec.parameter_count if mode == "twin" and ranks > 1 else 0)
        footprints[mode] = Footprint(device, _LIBRARY_BYTES + host, device <= chip.memory_bytes if chip else None)
    step = estimate_memory(config, ranks, layout.rows, layout.passes, logits_per_chunk)
    cost = replay_cost(config, layout, logits_per_chunk, chip.memory_bytes - step.total if chip else None)
    own = footprints[config.shadow.mode]
    advice = None
    if chip and not own.fits:

        def needs(config: Config, ranks: int) -> int:
            planned = plan_memory(config, replace(devices, ranks=ranks), logits_per_chunk)
            return _watched_bytes(planned, ranks, logits_per_chunk, chip)[0]

        advice = _advice(asked, ranks, needs, chip.memory_bytes)
    timing = _timing(config, layout, cost, chip) if chip else None
    return RunEstimate(footprints, stored * (2 if config.shadow.mode == "twin" else 1), cost, timing, advice)


def require_room(config: Config, ranks: int, logits_per_chunk: int, free_bytes: int) -> None:
    """Refuses a run that cannot fit. Fused kernels keep less than the estimate, so half of the activations count."""
    if training_bytes(config, ranks, logits_per_chunk, activation_share=0.5) > free_bytes:
        needed = training_bytes(config, ranks, logits_per_chunk)
        raise VktrainError(
            f"this run needs about {in_bytes(needed)} on each rank's device, and {in_bytes(free_bytes)} are free.\n"
            + _advice(config, ranks, partial(training_bytes, logits_per_chunk=logits_per_chunk), free_bytes)
        )


def _watched_bytes(config: Config, ranks: int, logits_per_chunk: int, chip: ChipSpec | None) -> tuple[int, int]:
    """The device's peak with the run's shadow, and what that copies to the host."""
    layout, device = layout_of(config, ranks), training_bytes(config, ranks, logits_per_chunk)
    if config.shadow.mode == "off":
        return device, 0
    step = estimate_memory(config, ranks, layout.rows, layout.passes, logits_per_chunk)
    cost = replay_cost(config, layout, logits_per_chunk, chip.memory_bytes - device if chip else None)
    # A replay begins once the step's activations are gone.
    replaying = max(0, cost.working_bytes - step.activations - step.buffers)
    return device + cost.recorded_bytes + replaying, cost.downloaded_bytes


def _advice(config: Config, ranks: int, needs: Callable[[Config, int], int], room: int) -> str:
    """Names keys, the least costly first, until the bytes that the run `needs` on its ranks fit in `room`."""
    keys, needed = {}, needs(config, ranks)
    for key, value in _savings(config, ranks):
        candidate = _with_key(config, key, value)
        if (less := needs(candidate, ranks)) < 0.98 * needed:
            config, needed, keys[key] = candidate, less, str(value).lower()
        if keys and needed <= room:
            return f"With {' '.join(map('='.join, keys.items()))}, it needs about {in_bytes(needed)}."
    sharded = replace(config, engine=EngineConfig("fsdp"), exact=False)
    counts = (ranks << doublings for doublings in range(1, 11))
    enough = next((n for n in counts if needs(sharded, n) <= room), None)
    if enough is None:
        return "No key makes it fit. Lower seq_len, or choose a smaller model."
    keys["engine"] = "fsdp"
    if "engine.shard_ranks" in keys:
        keys["engine.shard_ranks"] = str(enough)
    return f"It would fit on {counted(enough, 'rank')}, with {' '.join(map('='.join, keys.items()))}."


def _savings(config: Config, ranks: int) -> Iterator[tuple[str, object]]:
    """Each key with a value that may need less memory."""
    if config.shadow.mode == "twin":
        yield "shadow", "step"
    if config.engine.name == "fsdp":
        yield from {"engine.reduce_once": False, "engine.keep_gathered": False, "engine.shard_ranks": ranks}.items()
    elif not config.exact:
        yield "engine", "fsdp"
    rows = layout_of(config, ranks).rows
    for halvings in range(1, rows.bit_length()):
        yield "micro_batch_size", rows >> halvings
    yield "activation_checkpointing", True


def _with_key(config: Config, key: str, value: Any) -> Config:
    if key == "shadow":
        return _with_mode(config, value)
    if key.startswith("engine"):
        return with_engine(config, **{key.partition(".")[2] or "name": value})
    return replace(config, **{key: value})


def _with_mode(config: Config, mode: str) -> Config:
    return replace(config, shadow=replace(config.shadow, mode=mode))  # type: ignore[arg-type]


def _timing(config: Config, layout: BatchLayout, cost: ReplayCost, chip: ChipSpec) -> Timing:
    spec, fp32_rate = model_spec(config.model), _FP32_UTILIZATION * chip.fp32_flops
    flops = spec.flops_per_token(config.seq_len) * config.seq_len * layout.rows * layout.passes
    rate = fp32_rate if config.float_precision == "fp32" else _UTILIZATION * chip.peak_flops
    step = flops * (1 + config.recomputed_layers / len(spec.layers) / 3) / rate
    step += muon_flops(config, layout.ranks) / (fp32_rate if muon_dtype(config).itemsize == _FP32 else rate)
    device = cost.reference_flops / chip.fp32_flops + cost.rerun_flops / rate + cost.elementwise_bytes / chip.bandwidth
    host = cost.downloaded_bytes / _COPY_RATE + 2 * _BLOCK_SECONDS * len(spec.blocks)
    host += 2 * _MATRIX_SECONDS * muon_matrices(config).total() / layout.ranks
    opening = device + host + _ELEMENT_SECONDS * cost.sampled_elements
    return Timing(step, (flops * 4 / 3 + muon_flops(config, 1)) / fp32_rate, opening, opening + cost.steps * step)

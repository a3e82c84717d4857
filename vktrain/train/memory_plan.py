"""The memory plan: settles the `auto` of the keys that trade a device's memory for speed.

Recomputing costs the most, so memory goes to activations first, then to gathered weights, then to whole gradients.
`engine.reduce_once` and `engine.shard_ranks` change the order of a sum. They are chosen as if the keys that change no
bit, the shadow's included, were not set, and a resume keeps them.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from vktrain.config.schema import Config, EngineConfig, ShadowConfig
from vktrain.data.layout import BatchLayout
from vktrain.errors import counted
from vktrain.model.families import model_spec
from vktrain.model.memory import estimate_memory, layers_kept_between_passes
from vktrain.numerics.reference_step import paged_bytes, rows_per_chunk
from vktrain.record.schema import RunRecord
from vktrain.shadow.native.cost import twin_bytes

# The rest is for the libraries, the allocator's slack and the shadow's recordings.
_USABLE = 0.85
# No layer is recomputed to save less than this share of the memory.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Devices:
    """The devices that a run is planned for."""

    ranks: int
    #: On the one that has the least. Without it, `auto` recomputes nothing and keeps nothing.
    free_bytes: int | None
    ranks_per_node: int


def layout_of(config: Config, ranks: int) -> BatchLayout:
    return BatchLayout.of(config.batch_size, 1 if config.exact else config.micro_batch_size, ranks)


def training_bytes(config: Config, ranks: int, logits_per_chunk: int, activation_share: float = 1) -> int:
    """The device's peak with the twin, if there is one, and without replays, which give way."""
    spec, layout = model_spec(config.model), layout_of(config, ranks)
    step = estimate_memory(config, ranks, layout.rows, layout.passes, logits_per_chunk)
    state, passing = step.weights + step.gradients + step.optimizer, step.activations + step.buffers
    if config.shadow.mode == "twin":
        rows = rows_per_chunk(config.seq_len, layout.rows)
        state, passing = state + twin_bytes(config), max(passing, paged_bytes(spec, rows, rows, config.seq_len, 0))
    return state + int(activation_share * passing)


def with_engine(config: Config, **keys: Any) -> Config:
    return replace(config, engine=replace(config.engine, **keys))


def with_earlier_sums(config: Config, ranks: int, earlier: RunRecord | None) -> Config:
    """The config with an earlier launch's order of sums in place of `auto`, if it could give that launch's bits."""

    def circumstances(config: Config, ranks: int) -> tuple[object, ...]:
        return config.engine.name, config.backend, layout_of(config, ranks)

    if not (earlier and earlier.starts):
        return config
    if circumstances(config, ranks) != circumstances(earlier.config, earlier.starts[-1].world_size):
        return config
    keys = (key for key in ("reduce_once", "shard_ranks") if getattr(config.engine, key) == "auto")
    return with_engine(config, **{key: getattr(earlier.config.engine, key) for key in keys})


def plan_memory(config: Config, devices: Devices, logits_per_chunk: int) -> Config:
    """The config with the fastest choices that fit in place of `auto`. `config.precision` must be resolved."""
    planner = _Planner(devices, logits_per_chunk)
    if config.engine.name == "fsdp":
        config = planner.with_sums(config)
    config = planner.with_checkpointing(config)
    if config.engine.name == "fsdp" and config.engine.keep_gathered == "auto":
        config = with_engine(config, keep_gathered=planner.fits(with_engine(config, keep_gathered=True)))
    return config


def describe_memory_plan(config: Config, ranks: int) -> str:
    """What a planned config recomputes and sends, in words."""
    engine, count, layers = config.engine, config.recomputed_layers, config.model.layers
    parts = [f"recomputes {count} of {counted(layers, 'layer')}" if count else "recomputes no layer"]
    if engine.name == "fsdp":
        layout = layout_of(config, ranks)
        kept = layers_kept_between_passes(config, layout.rows) if layout.passes > 1 else 0
        often = f"once a pass for {counted(kept, 'layer')}" if kept else "at each use"
        parts.append(f"gathers weights {'once a step' if engine.keep_gathered is True else often}")
        is_once = engine.reduce_once is True or layout.passes == 1
        parts.append(f"reduces gradients {'once a step' if is_once else 'in every pass'}")
        if (size := engine.shard_size(ranks)) < ranks:
            parts.append(f"shards within groups of {counted(size, 'rank')}")
    return ", ".join(parts)


@dataclass(frozen=True)
class _Planner:
    devices: Devices
    logits_per_chunk: int

    def fits(self, config: Config) -> bool:
        free = self.devices.free_bytes
        return free is not None and self._needed(config) <= _USABLE * free

    def with_sums(self, config: Config) -> Config:
        ranks, node, asked = self.devices.ranks, self.devices.ranks_per_node, config.engine
        fastest = replace(config, shadow=ShadowConfig(), activation_checkpointing=False)
        fastest = replace(fastest, engine=EngineConfig("fsdp", shard_ranks=asked.shard_ranks))
        accumulates = layout_of(config, ranks).passes > 1
        reduce_once = asked.reduce_once
        if reduce_once == "auto":
            is_useful = accumulates and asked.shard_size(ranks) > 1
            reduce_once = is_useful and self.fits(with_engine(fastest, keep_gathered=True, reduce_once=True))
        size = asked.shard_size(ranks)
        # What is sent in every pass should stay within a node.
        if asked.shard_ranks == "auto" and accumulates and not reduce_once and node > 1 and ranks % node == 0:
            size = node if self.fits(with_engine(fastest, shard_ranks=node)) else ranks
        return with_engine(config, reduce_once=reduce_once, shard_ranks=size)

    def with_checkpointing(self, config: Config) -> Config:
        if config.activation_checkpointing != "auto":
            return config
        free, layers, count = self.devices.free_bytes, config.model.layers, 0

        def needed(count: int) -> int:
            return self._needed(replace(config, activation_checkpointing=count))

        if free is not None and not self.fits(replace(config, activation_checkpointing=False)):
            room = max(_USABLE * free, min(free, needed(layers) + _NEGLIGIBLE * free))
            count = bisect_left(range(layers), True, key=lambda count: needed(count) <= room)
        return replace(config, activation_checkpointing=True if count == layers else count or False)

    def _needed(self, config: Config) -> int:
        return training_bytes(config, self.devices.ranks, self.logits_per_chunk)

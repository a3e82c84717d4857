"""The faults by name, and how `fault=NAME[:layer=N][:rank=N][:step=N]` puts one into a run.

Each is a model of a kind of bug that has trained silently somewhere.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from vktrain.backend import Ops
from vktrain.config.parse import Count, Whole, parse_as
from vktrain.config.recipe import key_values
from vktrain.config.schema import Config, EvalConfig
from vktrain.data.layout import BatchLayout
from vktrain.data.sampler import Batch
from vktrain.distributed.world import World
from vktrain.engine.base import Engine
from vktrain.engine.observer import Observer, Step
from vktrain.errors import VktrainError, suggest
from vktrain.faults import engine, experts, kernels, muon, quantized
from vktrain.faults.engine import FaultyEngine
from vktrain.model.decoder import Block
from vktrain.model.families import model_spec
from vktrain.model.spec import Role

# What a run must have for a fault to change anything.
Need = Literal[
    "ranks",
    "rows",
    "passes",
    "accumulation",
    "masked tokens",
    "compile",
    "tied",
    "clip",
    "muon",
    "recipe",
    "e5m2",
    "scale axis",
    "evaluation",
    "experts",
    "spare experts",
    "balancing",
]


@dataclass(frozen=True)
class Fault:
    """A fault, and what a run needs for it to matter. Exactly one of `ops`, `block` and `engine` is set."""

    ops: type[Ops] | None = None
    block: Callable[[Block], None] | None = None
    engine: type[FaultyEngine] | None = None
    needs: tuple[Need, ...] = ()
    #: The blocks that it strikes; None for all.
    within: Role | None = None
    #: Unless told where, it strikes only the first layer, on the last rank.
    local: bool = False
    #: It cannot be confined to a layer, a rank or later steps.
    everywhere: bool = False


FAULTS = {
    "backward_shrink": Fault(kernels.BackwardShrink),
    "backward_clip": Fault(kernels.BackwardClip),
    "gradient_underflow": Fault(kernels.GradientUnderflow),
    "truncating_matmul": Fault(kernels.TruncatingMatmul),
    "narrow_accumulator": Fault(kernels.NarrowAccumulator),
    "attention_dq_zero": Fault(kernels.AttentionDqZero),
    "attention_stale_stats": Fault(kernels.AttentionStaleStats),
    "attention_strided_grad": Fault(kernels.AttentionStridedGrad),
    "attention_batch_only": Fault(kernels.AttentionBatchOnly, needs=("rows",)),
    "attention_not_causal": Fault(kernels.AttentionNotCausal),
    "attention_unscaled": Fault(kernels.AttentionUnscaled),
    "norm_backward": Fault(kernels.NormBackward),
    "logprob_first_weight": Fault(kernels.LogprobFirstWeight, needs=("masked tokens",), within="head"),
    "rope_bf16_angles": Fault(block=kernels.rope_bf16_angles, within="layer"),
    "compiled_stale_grad": Fault(block=kernels.compiled_stale_grad, needs=("compile",), within="layer"),
    "bit_flip": Fault(block=kernels.bit_flip, within="layer", local=True),
    "untied_head": Fault(block=kernels.untied_head, needs=("tied",), within="head", everywhere=True),
    "mean_of_means": Fault(engine=engine.MeanOfMeans, needs=("masked tokens", "passes")),
    "stale_gradients": Fault(engine=engine.StaleGradients),
    "labels_shifted_twice": Fault(engine=engine.LabelsShiftedTwice),
    "divided_twice": Fault(engine=engine.DividedTwice, needs=("ranks",)),
    "small_tensor_reduce": Fault(engine=engine.SmallTensorReduce, needs=("ranks",), everywhere=True),
    "bf16_reduce": Fault(engine=engine.Bf16Reduce, needs=("ranks",), everywhere=True),
    "unsynced_accumulation": Fault(engine=engine.UnsyncedAccumulation, needs=("ranks",)),
    "clip_on_one_rank": Fault(engine=engine.ClipOnOneRank, needs=("ranks", "clip"), everywhere=True),
    "bf16_masters": Fault(engine=engine.Bf16Masters),
    "detached_optimizer": Fault(engine=engine.DetachedOptimizer),
    "transposed_update": Fault(engine=engine.TransposedUpdate),
    "muon_not_orthogonalized": Fault(engine=muon.NotOrthogonalized, needs=("muon",)),
    "muon_partly_reduced": Fault(engine=muon.PartlyReduced, needs=("muon", "ranks")),
    "muon_update_clipped": Fault(engine=muon.UpdateClipped, needs=("muon", "clip"), everywhere=True),
    "muon_per_micro_batch": Fault(engine=muon.PerMicroBatch, needs=("muon", "accumulation"), everywhere=True),
    "muon_fused_whole": Fault(engine=muon.FusedOrthogonalized, needs=("muon",), everywhere=True),
    "muon_by_shard": Fault(engine=muon.ShardsOrthogonalized, needs=("muon", "ranks")),
    "scaled_matmul_shrink": Fault(quantized.ScaledMatmulShrink, needs=("recipe",), within="layer"),
    "fp8_gradient_format": Fault(quantized.GradientFormat, needs=("recipe", "e5m2"), within="layer"),
    "stale_quantized_weight": Fault(
        block=quantized.stale_quantized_weight, needs=("recipe", "evaluation"), within="layer"
    ),
    "scales_wrong_axis": Fault(quantized.ScalesWrongAxis, needs=("recipe", "scale axis"), within="layer"),
    "truncating_cast": Fault(quantized.TruncatingCast, needs=("recipe",), within="layer"),
    "narrow_scaled_accumulator": Fault(quantized.NarrowScaledAccumulator, needs=("recipe",), within="layer"),
    "router_gradient_lost": Fault(experts.RouterGradientLost, needs=("experts",), within="layer"),
    "balancing_gradient_lost": Fault(experts.BalancingGradientLost, needs=("experts", "balancing"), within="layer"),
    "balancing_gradient_scaled": Fault(
        block=experts.balancing_gradient_scaled, needs=("experts", "balancing"), within="layer"
    ),
    "uninitialized_rows": Fault(experts.UninitializedRows, needs=("experts",), within="layer"),
    "wrong_expert": Fault(experts.WrongExpert, needs=("experts", "spare experts"), within="layer"),
    "clip_without_experts": Fault(engine=experts.ClipWithoutExperts, needs=("experts", "clip"), everywhere=True),
}


@dataclass(frozen=True)
class Placement:
    layer: Whole | None = None
    rank: Whole | None = None
    #: The first step that the fault is in.
    step: Count = 1


class Injection(Observer):
    """A fault and its place in a run. As an observer it starts a late fault, so it precedes any that records."""

    def __init__(self, text: str) -> None:
        self.name, *options = text.split(":")
        if self.name not in FAULTS:
            raise VktrainError(f"there is no fault={self.name}. {suggest(self.name, FAULTS)}")
        self._fault, self._place = FAULTS[self.name], parse_as(Placement, key_values(options), "fault")
        if self._fault.everywhere and options:
            raise VktrainError(f"fault={self.name} cannot be confined to a layer, a rank or later steps.")
        if self._place.layer is not None and (self._fault.engine or self._fault.within == "head"):
            raise VktrainError(f"fault={self.name} does not sit in a layer.")
        self._waiting: list[Callable[[], None]] = []

    def adapt(self, config: Config) -> Config:
        """Gives the fault what it needs, where the config leaves that open. It may choose Muon, a recipe or experts."""
        if "compile" in self._fault.needs and config.compile == "auto":
            config = replace(config, compile=True)
        if "passes" in self._fault.needs and config.micro_batch_size is None:
            config = replace(config, micro_batch_size=max(1, config.batch_size // 2))
        if "accumulation" in self._fault.needs and config.micro_batch_size is None:
            config = replace(config, micro_batch_size=1)
        if "muon" in self._fault.needs:
            config = replace(config, optimizer=replace(config.optimizer, name="muon"))
        if "recipe" in self._fault.needs and config.precision == "auto":
            config = replace(config, precision="fp8" if "e5m2" in self._fault.needs else "fp8_rowwise")
        if "experts" in self._fault.needs and not (config.model.experts or config.model.init):
            config = replace(config, model=replace(config.model, experts=8))
        if "evaluation" in self._fault.needs and config.eval == EvalConfig():
            config = replace(config, eval=EvalConfig(every=self._place.step))
        return config

    def require_effect(self, config: Config, layout: BatchLayout) -> None:
        """Refuses a fault that would do nothing, since its pass would look like a miss."""
        needs: dict[Need, tuple[bool, str]] = {
            "ranks": (layout.ranks > 1, "two or more ranks: launch it with torchrun"),
            "rows": (layout.rows > 1, "two or more windows in a forward pass"),
            "passes": (layout.passes * layout.ranks > 1, "two or more forward passes: lower micro_batch_size"),
            "accumulation": (layout.passes > 1, "two or more forward passes on each rank: lower micro_batch_size"),
            "muon": (config.optimizer.name == "muon", "optimizer=muon"),
            "masked tokens": (config.batch_size > 1 and config.seq_len > 3, "a larger batch"),
            "compile": (config.compile is True, "compile=true"),
            "tied": (config.model.tied, "model.tied=true"),
            "clip": (config.optimizer.clip is not None, "optimizer.clip"),
            "recipe": (config.recipe is not None, "a precision such as fp8 or int8"),
            "e5m2": (config.recipe == "fp8", "precision=fp8, whose gradients have a format of their own"),
            "scale axis": (config.recipe != "fp8", "a recipe with more than one scale, such as precision=fp8_rowwise"),
            "evaluation": ((config.eval.every or config.steps) < config.steps, "an eval.every below steps"),
        }
        place, model = self._place, config.model
        needs |= {
            "experts": (model.experts > 0 and place.layer not in model.dense_layers, "a layer with experts"),
            "spare experts": (model.experts > model.experts_per_token, "more experts than a token takes"),
            "balancing": (model.balancing_weight > 0 and model.experts > model.experts_per_token, "a balancing loss"),
        }
        is_in_a_layers_linear = place.layer is not None and "linear" in vars(self._fault.ops or object)
        for met, what in (
            (not (config.recipe and is_in_a_layers_linear), "a layer whose linears are not quantized"),
            *(needs[need] for need in self._fault.needs),
            ((place.layer or 0) < config.model.layers, f"a layer below {config.model.layers}"),
            ((place.rank or 0) < layout.ranks, f"a rank below {layout.ranks}"),
            (place.step <= config.steps, f"a step up to {config.steps}"),
        ):
            if not met:
                raise VktrainError(f"fault={config.fault} would change nothing. It needs {what}.")

    def into_block(self, block: Block, world: World) -> None:
        layer = 0 if self._place.layer is None and self._fault.local else self._place.layer
        if layer is None or block.spec.name == model_spec(block.ctx.config).layers[layer].name:
            self._when_due(functools.partial(self.make_faulty, block), world)

    def into_engine(self, healthy: Engine, world: World) -> Engine:
        if self._fault.engine is None:
            return healthy
        faulty: FaultyEngine = self._fault.engine(healthy, world)
        self._when_due(lambda: setattr(faulty, "active", True), world)
        return cast(Engine, faulty)

    def into_batches(self, batches: Callable[[int], Batch]) -> Callable[[int], Batch]:
        """The batches, with masked tokens if the fault needs them. Masking is no fault: the shadow sees it too."""
        if "masked tokens" not in self._fault.needs:
            return batches

        def masked(step: int) -> Batch:
            batch = batches(step)
            rows, length = batch.weights_BT.shape
            lengths_B = np.linspace(length - 1, length // 2, rows).astype(int)
            return replace(batch, weights_BT=batch.weights_BT * (np.arange(length) < lengths_B[:, None]))

        return masked

    def make_faulty(self, block: Block) -> None:
        """Makes one block faulty now, if the fault applies to its kind."""
        if self._fault.within in (None, block.spec.role):
            block.ctx = replace(block.ctx, ops=self.faulty_ops(block.ctx.ops))
            if self._fault.block:
                self._fault.block(block)

    def faulty_ops(self, ops: Ops) -> Ops:
        if self._fault.ops is None:
            return ops
        faulty = copy.copy(ops)
        faulty.__class__ = _mixed(self._fault.ops, type(ops))  # type: ignore[arg-type]
        return faulty

    def before_step(self, step: Step) -> None:
        while self._waiting and step.number >= self._place.step:
            self._waiting.pop()()

    def _when_due(self, action: Callable[[], None], world: World) -> None:
        rank = world.size - 1 if self._place.rank is None and self._fault.local else self._place.rank
        if rank not in (None, world.rank):
            return
        if self._place.step == 1:
            action()
        else:
            self._waiting.append(action)


@functools.cache
def _mixed(fault: type[Ops], healthy: type[Ops]) -> type[Ops]:
    """The faulty class. There is one for all blocks, so that they can share compiled code."""
    return type(fault.__name__, (fault, healthy), {})

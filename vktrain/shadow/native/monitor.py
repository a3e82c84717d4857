"""The checks of every step: the gradient's invariants and sum over ranks, routing, and checkpointing's second pass.

They are computed on the device and read one step late. They only point: a suspicious value calls a replay, and a
gross one becomes a finding if that replay does not explain it. Shapes: R ranks, N values.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vktrain.distributed.shard import is_sharded
from vktrain.numerics.contract import load_contract
from vktrain.numerics.detector import Detector
from vktrain.numerics.invariants import InvariantMeter
from vktrain.numerics.messages import PICKS, PRODUCTS, RANK_SUM, RECOMPUTATION
from vktrain.numerics.ops import OPS
from vktrain.record.schema import ErrorMetrics, Observation
from vktrain.shadow.native.context import ShadowContext
from vktrain.shadow.native.product_meter import ProductMeter
from vktrain.shadow.native.rank_sums import RankSumMeter
from vktrain.shadow.native.recomputation import RecomputationCheck
from vktrain.shadow.native.routing_meter import RoutingMeter


class Monitor:
    """All ranks read the same values, and so decide the same."""

    def __init__(self, context: ShadowContext, detector: Detector) -> None:
        self._context, self._detector, self._limits = context, detector, load_contract().invariants
        model, device = context.engine.model, context.backend.device
        self._meter = InvariantMeter(model.spec, context.world, device)
        self._rank_sums = RankSumMeter(context)
        self._recomputation = RecomputationCheck(
            list(model.blocks.values()), device, bool(context.config.deterministic)
        )
        self.products, self._routing = ProductMeter(context), RoutingMeter(model, device)
        #: The step last read, if a tile of its quantized products looked wrong on some rank.
        self.wrong_products_at: int | None = None
        self._names = self._meter.names + [(block, RANK_SUM) for block in self._rank_sums.blocks]
        self._names += [(block, PRODUCTS) for block in self.products.blocks]
        self._names += [(block, PICKS) for block in self._routing.blocks]
        self._names += [(layer.spec.name, RECOMPUTATION) for layer in self._recomputation.layers]
        self._blocks_N = np.array([block for block, _ in self._names], dtype=str)
        self._is_tile_N = np.array([name == PRODUCTS for _, name in self._names], dtype=bool)
        self._is_sharded = is_sharded(context.engine.masters())
        self._usual_N = np.ones(len(self._names))
        self._unit = _rounding_unit(context)
        self._is_noisy_N = np.array([name in self._meter.noisy for name in self._names], dtype=bool)
        of_recipe = max(self._unit, self._limits.recipe_units.get(context.config.precision, 0))
        quantized = [name for name in self._meter.names if name[0] in self.products.blocks]
        self._is_quantized_N = np.array([name in quantized for name in self._names], dtype=bool)
        self._units_N = np.where(self._is_quantized_N, of_recipe, self._unit)
        self._units_N *= np.where(self._is_noisy_N, self._limits.noisy, 1)
        self._is_exact_N = np.array([name in (RANK_SUM, PICKS) for _, name in self._names], dtype=bool)
        self._units_N[self._is_exact_N] = load_contract().floors["float32"]
        self._recent_N = np.zeros(len(self._names))
        self._slopes_2RN = np.zeros((2, context.world.size, len(self._names)))
        self._sizes_RN = np.zeros_like(self._slopes_2RN[0])
        self._called_N = np.zeros(len(self._names), dtype=bool)
        self._in_flight: tuple[int, Callable[[], Tensor]] | None = None

    def watch(self, step: int, hooks: ExitStack) -> None:
        """Begins a step. `hooks` is closed after its backward passes."""
        self._meter.watch(self._context.engine.model.blocks, hooks)
        self._rank_sums.watch(hooks)
        self.products.watch(step, hooks)
        self._routing.watch(hooks)

    def start(self, step: int) -> None:
        """Queues this step's measurements, once its gradients are reduced. A collective that does not wait."""
        engine, world = self._context.engine, self._context.world
        own = self._meter(engine.masters(), engine.gradients())
        if self._is_sharded and not world.is_main_process:
            own = torch.zeros_like(own)
        values = own.new_zeros(3, world.size, len(self._names))
        values[:, world.rank, : own.shape[1]] = own
        values[0, world.rank, own.shape[1] :] = torch.cat(
            (self._rank_sums.take(), self.products.take(), self._routing.take(), self._recomputation.take())
        )
        self._in_flight = step, self._context.backend.download(world.sum_on_device(values))

    def read(self) -> list[str]:
        """Takes in the step that is in flight, and returns the blocks that it makes suspect."""
        if self._in_flight is None:
            return []
        (step, download), self._in_flight = self._in_flight, None
        values, limits, history = download().double().numpy() / self._units_N, self._limits, self._detector.history
        # A gradient that overflowed is skipped or ends the run.
        if not np.isfinite(values).all():
            self._sizes_RN[:] = 0
            return []
        if values[0][:, self._is_tile_N].any():
            self.wrong_products_at, values[0][:, self._is_tile_N] = step, 0
        history.depths["invariants"] = history.depths.get("invariants", 0) + 1
        self._sizes_RN = np.maximum(values[0], values[1] / limits.peak_per_rms)
        self._usual_N = np.maximum(1, self._usual_N * limits.forgetting)
        sizes_RN, slopes_RN = self._sizes_RN / self._usual_N, values[2] / self._usual_N
        self._slopes_2RN = np.maximum(0, self._slopes_2RN + np.stack((slopes_RN, -slopes_RN)) - limits.slope_drift)
        if self._detector.failed:
            return []
        score = sizes_RN.max(initial=0).item() / limits.gross
        history.highest_invariant_score = max(history.highest_invariant_score, score)
        is_gross_RN = (sizes_RN > limits.gross) & (self._sizes_RN > limits.above_recent * self._recent_N)
        self._recent_N = np.maximum(self._sizes_RN.max(0), self._recent_N * limits.recent_decay)
        pending = {(seen.where, seen.tensor, seen.rank) for seen in history.pending}
        for rank, index in np.argwhere(is_gross_RN).tolist():
            if (*self._names[index], rank) not in pending:
                figures = ErrorMetrics(error=float(self._sizes_RN[rank, index] * self._units_N[index]))
                history.pending += (
                    Observation("invariants", None, None, *self._names[index], figures, 0, rank, step=step),
                )
        suspect_N = ((sizes_RN > limits.suspicious) | (self._slopes_2RN.max(0) > limits.slope_alarm)).any(0)
        self._called_N |= suspect_N
        return list(dict.fromkeys(self._blocks_N[suspect_N].tolist()))

    def settle(
        self, blocks: Collection[str], observations: Sequence[Observation], format_errors: Sequence[tuple[str, float]]
    ) -> list[Observation]:
        """Learns what is usual from a clean replay of the step last read, and returns the gross values that stand.

        Outliers can make an 8-bit format's own error gross, so a block's explains as much as its control's does.
        """
        limits, history, errors_N = self._limits, self._detector.history, np.zeros_like(self._usual_N)
        replayed_N = np.isin(self._blocks_N, list(blocks))
        for seen in (seen for seen in observations if seen.direction == "backward" and seen.check in ("block", "op")):
            own_N = (self._blocks_N == seen.where) & (self._is_noisy_N | (seen.check == "block"))
            errors_N[own_N] = errors_N[own_N].clip(min=seen.figures.control_error)
        for block, error in format_errors:
            own_N = (self._blocks_N == block) & self._is_quantized_N
            # An identity is measured against what the format has left of the gradient, which may be nothing.
            errors_N[own_N] = errors_N[own_N].clip(min=error / max(1 - error, 1e-9))
            if error > self._detector.contract.uninformative_error:
                what = f"{self._context.config.precision} makes the channels of a product in {block} {error:.0%} off"
                self._detector.note("outliers", f"Outliers: {what}. Its invariants then show little.")
        # A block's rounding is in its passes' gradients already, and explains nothing of their sum or routing.
        explained_N = limits.usual_per_control_error * errors_N * ~self._is_exact_N / self._units_N
        most_N = explained_N.clip(min=limits.most_usual) * replayed_N
        self._usual_N = np.maximum(self._usual_N, np.minimum(self._sizes_RN.max(0) / 2, most_N))
        self._settle_recomputation(replayed_N)
        bars = dict(
            zip(self._names, np.maximum(limits.gross * self._usual_N, explained_N) * self._units_N, strict=True)
        )
        due = [
            self._against(seen, float(bars.get((seen.where, seen.tensor), 0.0)))
            for seen in history.pending
            if seen.where in blocks
        ]
        history.pending = tuple(seen for seen in history.pending if seen.where not in blocks)
        # A replay that was called in vain doubles the bar.
        self._usual_N = np.maximum(self._usual_N, np.minimum(self._usual_N * (1 + self._called_N), most_N))
        self._slopes_2RN[..., replayed_N], self._called_N[replayed_N] = 0, False
        self._recent_N[replayed_N] = np.minimum(self._recent_N, limits.gross * most_N)[replayed_N]
        return [seen for seen in due if seen is not None]

    def _settle_recomputation(self, replayed_N: np.ndarray) -> None:
        """Stops comparing the two passes if they have never agreed in a step whose replay was clean."""
        history, first = self._detector.history, len(self._names) - len(self._recomputation.layers)
        mismatches = self._sizes_RN[:, first:][:, replayed_N[first:]]
        if mismatches.any() and self._recomputation.is_bitwise and not history.passes_agreed:
            self._recomputation.stop()
            note = "The kernels do not repeat their bits, so activation checkpointing's two passes were not compared."
            self._detector.note(RECOMPUTATION, note)
            history.pending = tuple(seen for seen in history.pending if seen.tensor != RECOMPUTATION)
        elif mismatches.size:
            history.passes_agreed = True

    def _against(self, seen: Observation, gross: float) -> Observation | None:
        """A value that is still gross, with the control's error at which it sounds the alarm."""
        figures = ErrorMetrics(
            elements=1 << 40, error=seen.figures.error, control_error=gross / 2 / self._detector.contract.alarm
        )
        return replace(seen, figures=figures) if seen.figures.error > gross else None


def _rounding_unit(context: ShadowContext) -> float:
    """A typical relative rounding error of the run's coarsest format, and at least that of a long sum in FP32."""
    dtype = context.engine.model.ctx.dtype
    declared = filter(None, (context.backend.formats(op, dtype) for op in OPS))
    steps = [2.0**-numbers.mantissa_bits for formats in declared for numbers in (formats.operands, formats.result)]
    return max(max([torch.finfo(dtype).eps, *steps]) / 4, load_contract().floors["float32"])

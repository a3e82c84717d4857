"""What the shadow of a vktrain run has looked at, what a `pass` needs, and how the verdict states both."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from vktrain.backend.provenance import declared_formats
from vktrain.backend.quantization import numbers_of
from vktrain.numerics.call_site import direct_ops
from vktrain.numerics.detector import coverage_key
from vktrain.numerics.ops import OPS, QUANTIZED_OPS
from vktrain.record.schema import ShadowSummary
from vktrain.shadow.driver import Driver
from vktrain.shadow.native.check import Round
from vktrain.shadow.native.context import ShadowContext

_WITHOUT_KIND = re.compile(r"((op \w+|block) \w+|step backward) on rank \d+")
# A spot check takes these as a replay does. Of a block it sees no weight's gradient, and of the wiring only the inputs.
_SEEN_BY_SPOTS = ("op", "reduce", "replicas")


class CoverageKeeper:
    def __init__(self, context: ShadowContext, driver: Driver, among_ranks: bool) -> None:
        #: Whether the launch ended with a replay that was called for and could not be run.
        self.is_owed_a_replay = False
        self._context, self._driver, self._detector = context, driver, driver.detector
        self._spec = context.engine.model.spec
        self._checks = ["op", "block", "step", "update", *["reduce", "replicas"] * among_ranks]

    def found_right(self, due: Round, not_run: Collection[str]) -> list[str]:
        """The checks and places that this round shows to be right, if nothing in it exceeds a limit."""
        parts = [part for part in due.parts if part not in not_run]
        checks = _SEEN_BY_SPOTS if due.is_spot else [check for check in self._checks if check != "step"]
        return [f"{check} {part}" for check in (*checks, *["step"] * ("model" in parts)) for part in parts]

    def summary(self, caveats: Sequence[str]) -> ShadowSummary:
        context, blocks = self._context, list(self._spec.blocks)
        ops = [*self._spec.op_names, *QUANTIZED_OPS * bool(context.config.recipe)]
        parts = dict.fromkeys(self._checks, blocks) | {"op": [*ops, *blocks], "evaluation": ["model"]}
        owed = ["the last step's replay could not be run, because its gradient overflowed FP16"] * self.is_owed_a_replay
        formats, numbers = declared_formats(context.backend), numbers_of(context.config.recipe)
        used = [f"{op}: {text}" for op, text in formats.items() if op.endswith((context.precision, "fp32", *numbers))]
        remarks = [f"That is given the declared formats ({'; '.join(used)})"] if used else []
        return self._driver.summary(parts, self._required(), caveats=[*caveats, *owed], remarks=remarks)

    def migrate(self) -> None:
        """Drops what a history of format 1 says of no particular kind of block. The next replay covers them all."""
        history = self._detector.history
        history.informed = {key: ok for key, ok in history.informed.items() if not _WITHOUT_KIND.fullmatch(key)}

    def _calls_to_check(self) -> Iterator[tuple[str, str, int]]:
        """Each rank's replays: of every kind of block and its ops, both ways, and of its gradient in the model."""
        for rank, (kind, block) in itertools.product(range(self._context.world.size), self._spec.kinds.items()):
            for call in ("block", *(f"op {op}" for op in direct_ops(block, bool(self._context.config.recipe)))):
                has_backward = call == "block" or OPS[call.removeprefix("op ")].has_backward
                yield from ((f"{call} {way}", kind, rank) for way in ("forward", *["backward"] * has_backward))
            if not all(weight.tied_to for weight in block.weights.values()):
                yield "step backward", kind, rank

    def _required(self) -> Iterator[str]:
        """What a `pass` needs. All ranks replay the same blocks, but a rank may hold no shard of one."""
        yield from itertools.starmap(coverage_key, self._calls_to_check())
        for check in self._checks:
            yield from (coverage_key(check, rank=rank) for rank in range(self._context.world.size))
            for name, block in self._spec.blocks.items():
                if check in ("op", "block") or not all(weight.tied_to for weight in block.weights.values()):
                    yield f"{check} of {name}"

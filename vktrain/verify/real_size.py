"""Each kind of block, and every op in it, on the micro-batch that a rank trains on. The shadow's judge replays them.

The block makes the calls, so they have training's shapes and strides. Its weights and inputs are made up, and harsher
than a new model's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vktrain.model.spec import BlockSpec
from vktrain.numerics.call import Call
from vktrain.numerics.call_site import CallSite, direct_ops
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judge, Judgment
from vktrain.numerics.messages import INCOMING_GRADIENT
from vktrain.numerics.ops import OPS
from vktrain.numerics.recorder import RecordingOps
from vktrain.numerics.samples import Generator, SampleMaker
from vktrain.record.conformance import Shape, Trial
from vktrain.record.schema import ErrorMetrics, Observation
from vktrain.verify.candidate import Candidate, KernelError, implementation, is_out_of_memory
from vktrain.verify.matrix import MODEL, REAL_SIZE, Matrix, RowKey

_DOCUMENTS_IN_A_SEQUENCE = 4


class RealSizeCheck:
    """Fills the cell `real_size`. The ops of `displaced` are judged on the same blocks' inputs."""

    def __init__(
        self,
        matrix: Matrix,
        candidate: Candidate,
        displaced: Candidate | None,
        shape: Shape,
        reference_device: torch.device,
        seed: int,
    ) -> None:
        self._matrix, self._candidate, self._shape, self._seed = matrix, candidate, shape, seed
        self._sides = {False: candidate} | ({True: displaced} if displaced else {})
        self._device, self._judge = reference_device, Judge(candidate.backend, reference_device)

    def check(self, block: BlockSpec, why_not: str | None) -> Trial:
        """Judges one kind of block, unless there is a reason not to. Then its rows say that it was not tried."""
        calls: dict[str, None] = {}
        if why_not is None:
            try:
                self._matrix.draw_until_settled(lambda number: calls.update(self._draw(block, number)))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                why_not = "It ran out of memory. Lower micro_batch_size, or use a larger device."
        trial = Trial(f"the {block.kind}", self._shape, why_not, tuple(calls))
        if why_not:
            self._enter_gaps(block, trial.not_tried())
        return trial

    def finish(self) -> None:
        """Explains the rows that no block has filled."""
        for is_displaced, side in self._sides.items():
            for op in side.op_names:
                name = implementation(side.ops_for(op), op)
                self._matrix.skip(RowKey(op, REAL_SIZE, is_displaced), name, "the model does not call it directly.")

    def _draw(self, block: BlockSpec, number: int) -> dict[str, None]:
        call, judged = self._sample(block, Generator(self._seed, number, block.kind)).to(self._device), []
        for is_displaced, side in self._sides.items():
            place = RowKey(MODEL, REAL_SIZE, is_displaced)
            try:
                judged += self._check_block(side, block, call, is_displaced)
            except KernelError as error:
                self._matrix.enter_error(
                    place, side.implementation, KernelError(f"{block.name}, {self._shape}: {error}")
                )
                self._enter_gaps(block, f"{block.name} raised before this could be judged")
                break
        return dict.fromkeys(judged)

    def _check_block(self, side: Candidate, block: BlockSpec, call: Call, is_displaced: bool) -> list[str]:
        """Judges the block and the calls that it makes, and returns their descriptions."""
        is_recorded = bool(side.blocks[block.name].linears) or block.is_routed
        judged = [] if is_recorded else self._check_ops(side, block, call, is_displaced)
        if is_displaced:
            return judged
        ran = side.run_block(block.name, call, self._device)
        while ran.live_calls:
            site, op_call = ran.live_calls.pop(0)
            name = implementation(side.ops_in(block.name), str(site.op))
            self._enter(RowKey(str(site.op), REAL_SIZE), name, site, op_call.to(self._device))
            judged.append(_describe(site, op_call))
        site = replace(side.site(block.name), compiled=side.compiled and side.blocks[block.name].is_compiled)
        self._enter(RowKey(MODEL, REAL_SIZE), side.implementation, site, ran.call)
        return judged + (self._check_ops(side, block, ran.call, is_displaced) if is_recorded else [])

    def _check_ops(self, side: Candidate, block: BlockSpec, call: Call, is_displaced: bool) -> list[str]:
        """Judges the calls that the block makes, and returns their descriptions."""
        site, ops, alike = side.site(block.name), side.ops_in(block.name), load_contract().sampling.alike_calls
        # They are judged afterwards, since whatever raises during the run is blamed on the kernel.
        recorded: list[tuple[CallSite, Call]] = []
        recording = RecordingOps(ops, site, lambda *one: recorded.append(one), self._device, alike)

        def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            recording.weights = {key: inputs[key] for key in block.weights}
            return dict(site.function(recording)(inputs))

        side.run(run, call, self._device)
        recording.flush()
        recording.weights, described = {}, [_describe(*one) for one in recorded]
        while recorded:
            op_site, op_call = recorded.pop(0)
            op = str(op_site.op)
            place, name = RowKey(op, REAL_SIZE, is_displaced), implementation(ops, op)
            self._enter(place, name, op_site, op_call)
            if op_site in recording.overwrote_gradient:
                broken = Observation("op", op, "backward", block.name, INCOMING_GRADIENT, ErrorMetrics("broken"))
                self._matrix.enter_judgment(place, name, Judgment([broken]))
        return described

    def _enter(self, place: RowKey, name: str, site: CallSite, call: Call) -> None:
        self._matrix.enter_judgment(place, name, self._judge.whole(site, call))

    def _enter_gaps(self, block: BlockSpec, why: str) -> None:
        self._matrix.enter_gap(RowKey(MODEL, REAL_SIZE), self._candidate.implementation, why)
        for is_displaced, side in self._sides.items():
            for op in {
                *block.ops,
                *direct_ops(block, bool(side.recipe)),
                *(part for whole in block.ops for part in OPS[whole].parts),
            }:
                name = implementation(side.ops_in(block.name), op)
                self._matrix.enter_gap(RowKey(op, REAL_SIZE, is_displaced), name, why)

    def _sample(self, block: BlockSpec, generator: Generator) -> Call:
        spec, shape = self._candidate.spec, self._shape
        make = SampleMaker(generator, spec, torch.float32, (shape.sequences, shape.seq_len), shape.vocabulary)
        # A matrix widens its input a little, so that softmaxes are far from flat.
        weights = {
            key: make.weight(*w.shape, std=1.5 * w.shape[-1] ** -0.5)
            if len(w.shape) > 1
            else 1 + make.weight(*w.shape, std=0.25)
            for key, w in block.weights.items()
        }
        side_inputs = spec.tables(shape.seq_len) | {"targets": make.ids, "token_weights": make.per_token().abs()}
        if shape.documents:
            starts_BT = torch.special.ndtr(make.per_token()) < _DOCUMENTS_IN_A_SEQUENCE / shape.seq_len
            side_inputs["segments"] = starts_BT.cumsum(1)
        is_first, width = block.role == "embedding", spec.config.width
        inputs = block.bind(make.ids if is_first else make.per_token(width), side_inputs) | weights
        upstream = make.per_token() if block.role == "head" else make.per_token(width)
        return Call(inputs, (*block.arguments[: not is_first], *weights), output_gradients={"out": upstream})


def _describe(site: CallSite, call: Call) -> str:
    shown = [name for name in site.arguments if name in call.inputs and name not in site.tables]
    return f"{site.op}: " + ", ".join(f"{name} {' x '.join(map(str, call.inputs[name].shape))}" for name in shown)

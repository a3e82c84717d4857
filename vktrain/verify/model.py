"""The whole model: every parameter's gradient, and each block and op on the activations that it really meets.

One block's weights are in memory at a time, for the candidate as for the paged reference and control.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from vktrain.data.layout import MicroBatch
from vktrain.model.spec import split_parameter_name
from vktrain.numerics.balancing import balancing_call, balancing_observations, hides_balancing, of_router
from vktrain.numerics.call import HOST, Call, Tensors
from vktrain.numerics.call_site import CallSite, reference_and_control
from vktrain.numerics.contract import load_contract
from vktrain.numerics.judge import Judgment
from vktrain.numerics.metrics import measure
from vktrain.numerics.recorder import RecordingOps
from vktrain.numerics.reference_step import ReferenceStep, complete_gradients
from vktrain.numerics.samples import Generator
from vktrain.record.conformance import ParameterGradient
from vktrain.record.schema import Observation
from vktrain.verify.accuracy import AccuracyRow, ScoredObservation, score_observation
from vktrain.verify.candidate import BlockRun, Candidate, KernelError, implementation
from vktrain.verify.layouts import LENGTHS, WIDTH
from vktrain.verify.matrix import MODEL, TRAINING, Matrix, RowKey
from vktrain.verify.ops import check_invariance

BLOCKS, COMPILED = "blocks", "compiled_blocks"


@dataclass(frozen=True)
class ModelSetup:
    """The model that candidates are given, and where its reference runs."""

    weights: Mapping[str, Tensor]
    reference_device: torch.device
    rows: int
    length: int
    seed: int

    def batch(self, candidate: Candidate, draw: int) -> MicroBatch:
        """A random batch. Some tokens have no weight, as padding has none. The weights include the loss scale."""
        windows_BW = Generator(self.seed, draw, "batch").tokens(candidate.model.vocab_size, self.rows, self.length + 1)
        weights_BT = torch.ones(self.rows, self.length)
        weights_BT[0, 1 + self.length * 3 // 4 :] = 0
        loss_scale = load_contract().sampling.verify_fp16_loss_scale if candidate.precision == "fp16" else 1
        weights_BT *= loss_scale / weights_BT.sum()
        return MicroBatch(windows_BW[:, :-1].contiguous(), windows_BW[:, 1:].contiguous(), weights_BT)

    def trusted(self, candidate: Candidate, recorded: Mapping[str, Tensors] | None = None) -> list[ReferenceStep]:
        """The reference and the control."""
        device = self.reference_device
        sides = reference_and_control(candidate.model, candidate.precision, candidate.backend.formats, device)
        return [ReferenceStep(ctx, self.weights, device, True, recorded) for ctx in sides]


class BlockRunner:
    """A candidate's pass. The forward one keeps each block's input, and the backward one runs the block again."""

    def __init__(self, candidate: Candidate, weights: Mapping[str, Tensor], batch: MicroBatch) -> None:
        self._candidate, self._weights = candidate, weights
        self._side_inputs = candidate.spec.tables(batch.ids_BT.shape[1]) | {
            "targets": batch.targets_BT,
            "token_weights": batch.weights_BT,
        }
        self._inputs: Tensors = {}
        self._upstream = -batch.weights_BT
        self._tied: Tensors = {}
        #: By block, `BlockRun.recorded`. What belongs to the backward pass is added as it goes.
        self.recorded: dict[str, Tensors] = {}
        x = batch.ids_BT
        for block in candidate.blocks:
            self._inputs[block] = x
            ran = candidate.run_block(block, self._call(block))
            x, self.recorded[block] = ran.call.outputs["out"], ran.recorded
        self.logprobs_BT = x

    def backward(self, block: str) -> BlockRun:
        """The block's call with its results. Ask for the head's first, and so on down."""
        call = replace(self._call(block), output_gradients={"out": self._upstream})
        ran = self._candidate.run_block(block, call)
        self._upstream = ran.call.gradients.get(self._candidate.spec.blocks[block].arguments[0], self._upstream)
        self.recorded[block] = ran.recorded
        return ran

    def parameter_gradients(self, block: str, call: Call) -> Tensors:
        """The gradients that this call completes. A tied head's waits for the embedding's."""
        return dict(complete_gradients(self._candidate.spec.blocks[block], call.gradients, self._tied))

    def _call(self, block: str) -> Call:
        spec, x = self._candidate.spec.blocks[block], self._inputs[block]
        weights, activations = spec.select(self._weights), spec.arguments[:1] if x.is_floating_point() else ()
        return Call(spec.bind(x, self._side_inputs) | weights, (*activations, *weights))


class Expected:
    """The reference's and the control's gradients, made a block at a time as they are asked for."""

    def __init__(
        self, setup: ModelSetup, candidate: Candidate, batch: MicroBatch, recorded: Mapping[str, Tensors] | None = None
    ) -> None:
        self._candidate, self._sides = candidate, setup.trusted(candidate, recorded)
        placed = batch.map(lambda tensor: tensor.to(setup.reference_device))
        self._streams = [side.gradients([placed]) for side in self._sides]
        self._gradients: list[Tensors] = []

    def advance(self, block: str) -> None:
        """Drops the last block's gradients, and makes this one's."""
        self._gradients = []
        count = sum(not weight.tied_to for weight in self._candidate.spec.blocks[block].weights.values())
        with self._candidate.backend.full_precision():
            self._gradients = [{name: g.cpu() for name, g in islice(stream, count)} for stream in self._streams]

    def score_gradients(self, gradients: Tensors) -> Iterator[ScoredObservation]:
        for name, got in gradients.items():
            tensors = got, self._gradients[0][name], self._gradients[1][name]
            seen = Observation("step", None, "backward", *split_parameter_name(name), measure(*tensors))
            yield score_observation(seen, *tensors)

    def score_logprobs(self, got_BT: Tensor) -> ScoredObservation:
        """Scores the model's output, once the first block has been asked for."""
        reference_BT, control_BT = (side.logprobs[0].cpu() for side in self._sides)
        return score_output("model's output", got_BT, reference_BT, control_BT)


def score_output(name: str, got: Tensor, reference: Tensor, control: Tensor) -> ScoredObservation:
    seen = Observation("evaluation", None, "forward", "model", name, measure(got, reference, control))
    return score_observation(seen, got, reference, control)


def check_model_accuracy(
    matrix: Matrix, setup: ModelSetup, candidate: Candidate, displaced: Candidate | None
) -> tuple[ParameterGradient, ...]:
    """Enters the model's accuracy rows. The ops of `displaced` are judged on the candidate's activations."""
    whole, name = RowKey(MODEL, TRAINING), candidate.implementation
    parameters: dict[str, AccuracyRow] = defaultdict(AccuracyRow)

    def check_block(runner: BlockRunner, expected: Expected, block: str) -> None:
        ran = runner.backward(block)
        call = ran.call
        for op_site, op_call in ran.live_calls:
            op, replayed = str(op_site.op), candidate.replay_trusted(op_site, op_call.to(HOST))
            matrix.enter_call(RowKey(op, TRAINING), implementation(candidate.ops_in(block), op), replayed)
        compiled = candidate.compiled and candidate.blocks[block].is_compiled
        site = replace(candidate.site(block), compiled=compiled)
        matrix.enter_call(RowKey(MODEL, COMPILED if compiled else BLOCKS), name, candidate.replay_trusted(site, call))
        if hides_balancing(site):
            alone = candidate.replay_trusted(*of_router(site, candidate.run_block(block, balancing_call(call)).call))
            judgment = Judgment(balancing_observations(alone.observations()), alone)
            matrix.enter_judgment(RowKey(MODEL, COMPILED), name, judgment)
        _check_ops(matrix, candidate, block, call, displaced=False)
        if displaced:
            try:
                _check_ops(matrix, displaced, block, call, displaced=True)
            except KernelError as error:
                matrix.enter_error(RowKey(MODEL, BLOCKS, displaced=True), displaced.implementation, error)
        expected.advance(block)
        for seen, accuracy in expected.score_gradients(runner.parameter_gradients(block, call)):
            matrix.enter(whole, name, seen, accuracy)
            parameters[f"{seen.where}.{seen.tensor}"].enter(seen, accuracy)

    def draw(number: int) -> None:
        batch = setup.batch(candidate, number)
        try:
            runner = BlockRunner(candidate, setup.weights, batch)
            expected = Expected(setup, candidate, batch, runner.recorded)
            for block in reversed(candidate.blocks):
                check_block(runner, expected, block)
        except KernelError as error:
            matrix.enter_error(whole, name, error)
        else:
            matrix.enter(whole, name, *expected.score_logprobs(runner.logprobs_BT))

    matrix.draw_until_settled(draw)
    places = {RowKey(MODEL, cell): name for cell in (BLOCKS, *[COMPILED] * candidate.compiled)}
    for own in filter(None, (candidate, displaced)):
        for op in own.op_names:
            places[RowKey(op, TRAINING, own is displaced)] = implementation(own.ops_for(op), op)
    for place, code in places.items():
        if matrix.accuracy_row(whole, "forward", name).error:
            matrix.enter_gap(place, code, "the model raised before all of this could run")
        matrix.skip(place, code, "the model does not call it directly.")
    matrix.skip(RowKey(MODEL, COMPILED), name, "the layers would train eagerly. compile=true checks them.")
    return tuple(ParameterGradient(key, t.outcome()[0], t.accuracy) for key, t in parameters.items() if t.accuracy)


def check_model_invariance(matrix: Matrix, setup: ModelSetup, candidate: Candidate) -> None:
    """Checks each block on its real activations and gradients. If none changes a bit, nor does the model."""
    batch = replace(setup, rows=len(LENGTHS), length=WIDTH).batch(candidate, 0)
    batch = replace(batch, weights_BT=torch.full_like(batch.weights_BT, batch.weights_BT[0, 0].item()))

    def calls() -> Iterator[tuple[CallSite, Call]]:
        runner = BlockRunner(candidate, setup.weights, batch)
        for block in reversed(candidate.blocks):
            ran = runner.backward(block)
            inputs = {name: tensor for name, tensor in ran.call.inputs.items() if name not in ran.recorded}
            # The balancing loss is that of a whole sequence, which some cells cut up.
            inputs |= {name: torch.zeros_like(t) for name, t in inputs.items() if name == "token_weights"}
            yield candidate.site(block), replace(ran.call, inputs=inputs, outputs={}, gradients={})
            del ran, inputs

    check_invariance(matrix, candidate, MODEL, candidate.implementation, calls())


def _check_ops(matrix: Matrix, candidate: Candidate, block: str, call: Call, displaced: bool) -> None:
    site, ops = candidate.site(block), candidate.ops_in(block)
    # They are judged afterwards, since whatever raises during the run is blamed on the kernel.
    recorded: list[tuple[CallSite, Call]] = []
    recording = RecordingOps(ops, site, lambda op_site, op_call: recorded.append((op_site, op_call)))
    candidate.run(site.function(recording), call)
    recording.flush()
    while recorded:
        op_site, op_call = recorded.pop(0)
        op, replayed = str(op_site.op), candidate.replay_trusted(op_site, op_call)
        matrix.enter_call(RowKey(op, TRAINING, displaced), implementation(ops, op), replayed)

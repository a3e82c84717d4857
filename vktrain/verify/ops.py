"""Each op by itself, on made-up inputs, in every cell."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from vktrain.backend.formats import DTYPES
from vktrain.numerics.call import Call, Results, Tensors
from vktrain.numerics.call_site import CallSite
from vktrain.numerics.contract import load_contract
from vktrain.numerics.ops import OPS, ReferenceOps
from vktrain.numerics.samples import Generator, SampleMaker
from vktrain.record.schema import Direction
from vktrain.verify.candidate import Candidate, KernelError, implementation
from vktrain.verify.invariance import Invariance
from vktrain.verify.layouts import CELLS, LENGTHS, WIDTH, BaseBatch
from vktrain.verify.matrix import DIRECTIONS, Matrix, RowKey

HEAD_CHUNKS = "head_chunks"
# Seven chunks, which straddle the rows of the batch. The last is short.
_ROWS_PER_CHUNK = 100


def sample_batches(candidate: Candidate, op: str, generator: Generator) -> Iterator[BaseBatch]:
    """Random inputs for the op, at each of the sizes that the model declares for it."""
    vocabulary = min(candidate.model.vocab_size, load_contract().sampling.verify_vocabulary)
    make = SampleMaker(generator, candidate.spec, DTYPES[candidate.precision], (len(LENGTHS), WIDTH), vocabulary)
    declared = [sizes for block in candidate.spec.kinds.values() for sizes in block.ops.get(op, [])]
    for sizes in (sizes for index, sizes in enumerate(declared) if sizes not in declared[:index]):
        sample = OPS[op].sample
        assert sample
        arguments = sample(make, **sizes)
        inputs = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        constants: dict[str, int | float | str] = {
            name: value for name, value in arguments.items() if isinstance(value, int | float)
        }
        floats = tuple(name for name, t in inputs.items() if t.is_floating_point() and name not in OPS[op].tables)
        site = replace(candidate.site("cells", op), constants=constants)
        out = site.function(ReferenceOps())(inputs)["out"]
        yield BaseBatch(
            site, Call(inputs, floats, output_gradients={"out": generator.normal(*out.shape).to(out.dtype)})
        )


def check_op_accuracy(matrix: Matrix, candidate: Candidate, op: str, seed: int, displaced: bool) -> None:
    name = implementation(candidate.ops_for(op), op)

    def draw(cell: str, number: int) -> None:
        place = RowKey(op, cell, displaced)
        made_up = sample_batches(candidate, op, Generator(seed, number, op))
        layout = "batch_whole" if cell == HEAD_CHUNKS else cell
        calls = ((base.site, base.cut(one, one.real_BT)) for base in made_up for one in base.passes(layout))
        for count, (sampled, call) in enumerate(calls, 1):
            site = replace(sampled, where=cell, call=count)
            try:
                got = run_op(candidate, site, call)
            except KernelError as error:
                matrix.enter_error(place, name, error, candidate.replay_trusted(site, call))
                return
            matrix.enter_call(place, name, candidate.replay_trusted(site, replace(call, **vars(got))))

    for cell in (*CELLS, HEAD_CHUNKS) if op == "linear_logprobs" else CELLS:
        matrix.draw_until_settled(partial(draw, cell))


def run_op(candidate: Candidate, site: CallSite, call: Call, grad_enabled: bool = True) -> Results:
    ops = candidate.ops_for(str(site.op))
    if site.where == HEAD_CHUNKS:
        # A training batch can fill many chunks of the head. Those of verify are too small, unless the chunks shrink.
        ops = copy.copy(ops)
        vars(ops)["logits_per_chunk"] = _ROWS_PER_CHUNK * len(call.inputs["weight"])
    given: Tensors = {}

    def function(inputs: Tensors) -> Mapping[str, torch.Tensor]:
        given.update(inputs)
        with torch.set_grad_enabled(grad_enabled):
            return site.function(ops)(inputs)

    got = candidate.run(function, call)
    # Every call here gets a fresh copy, so no result would show it. In training it would corrupt the model.
    if "weight" in given and not torch.allclose(given["weight"].detach().cpu(), call.inputs["weight"], 0, 0, True):
        raise KernelError("it wrote to its weight, which an op must leave unchanged.")
    return got


def check_op_invariance(matrix: Matrix, candidate: Candidate, op: str, seed: int) -> None:
    calls = ((base.site, base.call) for base in sample_batches(candidate, op, Generator(seed, 0, op)))
    check_invariance(matrix, candidate, op, implementation(candidate.ops_for(op), op), calls)


def check_invariance(
    matrix: Matrix, candidate: Candidate, op: str, name: str, calls: Iterable[tuple[CallSite, Call]]
) -> None:
    """Enters the invariance rows, which pass if all these calls are invariant. A failed one is not run again."""
    passing: dict[str, list[Direction]] = {cell: list(DIRECTIONS) for cell in CELLS}
    try:
        for site, call in calls:
            ops = candidate.ops_for(site.op) if site.op else candidate.ops_in(site.where)
            invariance, attachment = (
                Invariance(site, call, ops, candidate.run),
                partial(candidate.replay_trusted, site, call),
            )
            for cell, directions in passing.items():
                for direction, found in (invariance.differences(cell, directions) if directions else {}).items():
                    if found.message:
                        matrix.enter_invariance(
                            RowKey(op, cell), direction, name, found.size, found.message, attachment
                        )
                        directions.remove(direction)
            # They hold a block's weights and gradients, and the next block's are about to be made.
            del call, invariance, attachment
        size, detail = 0.0, ""
    except KernelError as error:
        size, detail = math.inf, f"{op} raised: {error}"
    for cell, directions in passing.items():
        for direction in directions:
            matrix.enter_invariance(RowKey(op, cell), direction, name, size, detail)

"""The ops of a mixture of experts, on made-up operands: ties among scores, and empty and uneven groups."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from vktrain.backend.formats import DTYPES
from vktrain.numerics.call import Call
from vktrain.numerics.samples import Generator
from vktrain.verify.candidate import Candidate, KernelError, implementation
from vktrain.verify.matrix import EDGE_CASES, Matrix, RowKey
from vktrain.verify.ops import run_op

# The rows of each expert: empty groups at both ends and between, sizes around a kernel's tiles, and one with all rows.
_GROUPS = ((0, 1, 63, 0, 0, 64, 65, 7, 0), (3, 0, 1030, 129), (0, 0, 37, 0), (1, 1), (16,) * 8)
_MOST_WIDTH = 512


def check_expert_ops(matrix: Matrix, candidate: Candidate, seed: int) -> None:
    """Enters the rows of `edge_cases`."""

    def draw(number: int) -> None:
        for count, (op, call) in enumerate(_calls(candidate, Generator(seed, number, EDGE_CASES)), 1):
            constants: dict[str, int | float | str] = {"k": candidate.model.experts_per_token} if op == "top_k" else {}
            site = replace(candidate.site(EDGE_CASES, op), call=count, constants=constants)
            place, name = RowKey(op, EDGE_CASES), implementation(candidate.ops_for(op), op)
            try:
                # A backend may have other kernels for inference.
                got = run_op(candidate, site, call, grad_enabled=bool(call.differentiable))
            except KernelError as error:
                matrix.enter_error(place, name, error, candidate.replay_trusted(site, call))
            else:
                matrix.enter_call(place, name, candidate.replay_trusted(site, replace(call, **vars(got))))

    matrix.draw_until_settled(draw)


def _calls(candidate: Candidate, generator: Generator) -> Iterator[tuple[str, Call]]:
    model, dtype = candidate.model, DTYPES[candidate.precision]
    for shape in ((3, 67, model.experts), (2, 1, model.experts)):
        logits = generator.normal(*shape, std=3)
        for scores in (logits, logits.round(), -logits.abs() - 1):
            yield "top_k", Call({"scores": scores.to(dtype)}, ())
        inputs = {"logits": logits, "balancing": generator.normal(*shape)}
        yield "router_softmax", Call(inputs, ("logits",), output_gradients={"out": generator.normal(*shape)})
    width, hidden = min(model.width, _MOST_WIDTH), min(model.expert_width, _MOST_WIDTH)
    for sizes in _GROUPS:
        for outer, inner in ((2 * hidden, width), (width, hidden)):
            x, weight = generator.normal(sum(sizes), inner), generator.normal(len(sizes), outer, inner, std=inner**-0.5)
            inputs = {"x": x.to(dtype), "weight": weight.to(dtype), "ends": torch.tensor(sizes).cumsum(0).int()}
            upstream = {"out": generator.normal(sum(sizes), outer).to(dtype)}
            yield "grouped_linear", Call(inputs, ("x", "weight"), output_gradients=upstream)
            yield "grouped_linear", Call(inputs, ())

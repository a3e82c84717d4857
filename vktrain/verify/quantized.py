"""The two ops of a quantized linear, on made-up operands at the edges of its formats and of a kernel's tiles."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from vktrain.backend.formats import DTYPES
from vktrain.numerics.call import Call, Tensors
from vktrain.numerics.ops import QUANTIZED_OPS
from vktrain.numerics.products import op_calls
from vktrain.numerics.samples import Generator
from vktrain.verify.candidate import Candidate, KernelError, implementation
from vktrain.verify.matrix import EDGE_CASES, Matrix, RowKey

# Tokens, input width and output width. The first fills no tile and no block of scales, and the last has long sums.
_SHAPES = ((67, 200, 75), (128, 64, 256), (1, 96, 48), (4100, 48, 32), (32, 4128, 48))


def check_quantized_ops(matrix: Matrix, candidate: Candidate, seed: int) -> None:
    """Enters the rows of `edge_cases`. A gradient's row is that of the products in the backward pass."""
    block = next(block for block in candidate.blocks.values() if block.linears)
    site, key = candidate.site(block.spec.name), next(iter(block.linears))
    names = {op: implementation(block.ctx.ops, op) for op in QUANTIZED_OPS}

    def linear(inputs: Tensors) -> Tensors:
        return {"out": block.linears[key](inputs["x"], inputs["weight"])}

    def draw(number: int) -> None:
        count = 0
        for operands in _operands(Generator(seed, number, EDGE_CASES)):
            x, weight, dy = (t.to(DTYPES[candidate.precision]) for t in operands)
            call = Call({"x": x, "weight": weight}, ("x", "weight"), output_gradients={"out": dy})
            try:
                _, products = candidate.watch(block.spec.name, partial(candidate.run, linear, call))
            except KernelError as error:
                for op, name in names.items():
                    matrix.enter_error(RowKey(op, EDGE_CASES), name, KernelError(f"it or its partner did: {error}"))
                return
            for product in products:
                for op_site, op_call in op_calls(site, product, count := count + 1):
                    op, replayed = str(op_site.op), candidate.replay_trusted(op_site, op_call.to(torch.device("cpu")))
                    matrix.enter_call(RowKey(op, EDGE_CASES), names[op], replayed)

    matrix.draw_until_settled(draw)


def _operands(generator: Generator) -> Iterator[list[Tensor]]:
    """x, weight and dy."""
    for tokens, inner, outer in _SHAPES:
        shapes = (tokens, inner), (outer, inner), (tokens, outer)
        yield [generator.normal(*shape) for shape in shapes]
    tokens, inner, outer = _SHAPES[0]
    shapes = (tokens, inner), (outer, inner), (tokens, outer)
    # Every value is the format's largest, at which an integer kernel that adds pairs in 16 bits saturates.
    yield [generator.normal(*shape).add_(1).sign() for shape in shapes]
    # Rows and columns of very different sizes, so that many values are subnormal or vanish, and some of zeros.
    uneven = [generator.normal(*s) * generator.normal(s[0], 1).exp() * generator.normal(s[1]).exp() / 8 for s in shapes]
    for matrix in uneven:
        matrix[3], matrix[:, 5] = 0, 0
    yield uneven

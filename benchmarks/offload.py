"""Compares the host's work around offloaded matmuls with doing the matmuls on the host, in FP32.

    python benchmarks/offload.py [--tokens N] [--passes N] [--rounds N] [RECIPE] [key=value ...]

It takes one layer's linears forward and backward through the offload, in the ATOM's format, with a chip that takes no
time. Every step has new weights. Times are this process's CPU time on one thread, and the median of the rounds.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vktrain.config.recipe import load_config
from vktrain.model.families import model_spec
from vktrain_cpu import CpuBackend
from vktrain_offload.ops import OffloadOps
from vktrain_rebellions.chip import Atom

TARGET = 0.25
#: A linear's input, weight and output gradient.
Case = tuple[Tensor, Tensor, Tensor]


class InstantAtom(Atom):
    """An ATOM that computes nothing. With `copies`, each transfer costs the host one copy of its bytes."""

    def __init__(self, copies: bool) -> None:
        super().__init__()
        self.copies, self.bytes_moved = copies, 0
        self._results: dict[tuple[int, int], Tensor] = {}

    def upload(self, matrix: Tensor, is_finite: bool) -> Tensor:
        return self._transfer(matrix)

    def multiply(self, a_MK: Tensor, b_KN: Tensor) -> Tensor:
        if (shape := (len(a_MK), b_KN.shape[1])) not in self._results:
            self._results[shape] = torch.randn(shape).to(self.dtype)
        return self._transfer(self._results[shape])

    def _transfer(self, matrix: Tensor) -> Tensor:
        self.bytes_moved += matrix.nbytes
        return matrix.clone() if self.copies else matrix


def step_seconds(linear: Callable[[Tensor, Tensor], Tensor], cases: list[Case], passes: int) -> float:
    start = time.process_time()
    for _ in range(passes):
        outputs = [linear(x, weight) for x, weight, _ in cases]
        for x, weight, dy in reversed(cases):
            torch.autograd.grad(outputs.pop(), (x, weight), dy)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="in a pass: by default a rank's share of 32")
    parser.add_argument("--passes", type=int, default=1, help="in a step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("settings", nargs="*", default=["vkore_325m"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    CpuBackend().start(0, deterministic=False)
    layer = model_spec(load_config(options.settings).model).blocks["layers.0"]
    cases = [
        (
            torch.randn(options.tokens, weight.shape[1], requires_grad=True),
            (0.02 * torch.randn(weight.shape)).requires_grad_(),
            1e-5 * torch.randn(options.tokens, weight.shape[0]),
        )
        for weight in layer.weights.values()
        if len(weight.shape) == 2
    ]
    optimizer = torch.optim.SGD([weight for _, weight, _ in cases], lr=1e-4)
    for _, weight, _ in cases:
        weight.grad = torch.randn_like(weight)
    chip = InstantAtom(copies=False)
    linears: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "FP32 matmuls": F.linear,
        "offload": OffloadOps(chip).linear,
        "offload, copying what it transfers": OffloadOps(InstantAtom(copies=True)).linear,
    }
    rounds = []
    for _ in range(1 + options.rounds):
        optimizer.step()
        chip.bytes_moved = 0
        rounds.append([step_seconds(linear, cases, options.passes) for linear in linears.values()])
    medians = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
    for name, seconds in zip(linears, medians, strict=True):
        print(f"{name:36} {seconds:6.3f} s  {seconds / medians[0]:5.2f} times")
    flops = 6 * options.passes * options.tokens * sum(weight.numel() for _, weight, _ in cases)
    print(f"The FP32 matmuls ran at {flops / medians[0] / 1e9:.0f} GFLOP/s.")
    met = medians[1] <= TARGET * medians[0]
    print(
        f"{chip.bytes_moved / 1e6:,.0f} MB transferred a step. The target of {TARGET} is {'met' if met else 'missed'}."
    )
    sys.exit(not met)


if __name__ == "__main__":
    main()

"""What each part of `verify` costs, by arithmetic, and whether this machine can afford it.

benchmarks/verify_gate.py holds the estimates against real peaks and times.
"""

import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vktrain.backend.formats import DTYPES
from vktrain.errors import in_bytes
from vktrain.model.families import model_spec
from vktrain.model.spec import BlockSpec
from vktrain.numerics.call import HOST, elements_at_once
from vktrain.numerics.contract import load_contract
from vktrain.record.conformance import Shape
from vktrain.shadow.external.memory import memory_budget
from vktrain.shadow.native.context import shadow_device
from vktrain.train.build import Plan
from vktrain.verify.layouts import CELLS, LENGTHS, WIDTH

_FP32 = 4
#: Python, torch and their libraries.
PROCESS_BYTES = 600 << 20
# The call and its gradient, the same for one op, the reference's and the control's, and the statistics'
# intermediates. With the allocator's gaps, two runs on a CPU come to 18 copies, and 7 of the activations.
_HOST_COPIES = 20
# The candidate's weights, cast and gradient, the same for the reference and the control, and the slices of exact sums.
_DEVICE_COPIES = 12
_ACTIVATION_COPIES = 8
# How often unfused code reads or writes each FP32 element: of a result that is measured, and of a softmax.
_PASSES_TO_MEASURE, _PASSES_OVER_SCORES = 60, 50
# Less work than this is not worth measuring the machine for.
_SMALL_FLOPS = 1e10
_PROBE_SECONDS, _PROBE_SIDES = 0.02, (64, 128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Cost:
    """One part's work and peak memory. Where the device is the host, `host_bytes` includes `device_bytes`."""

    #: The matmuls of the code under test.
    flops: float
    #: The matmuls of the reference and the control, and what their other kernels read and write.
    reference_flops: float
    reference_bytes: float
    reference_device: torch.device
    device_bytes: int
    host_bytes: int


def small_cells_cost(plan: Plan, shape: Shape) -> Cost:
    """The cost of every cell but `real_size`. `shape` is that of the whole-model check.

    One block is in memory at a time, so the largest block decides: a count of FP32 copies of its weights, and of
    its activations. Only decoding holds all weights.
    """
    model, itemsize = plan.config.model, DTYPES[plan.precision].itemsize
    spec, in_a_cell = model_spec(model), len(LENGTHS) * WIDTH
    block = _FP32 * spec.largest_block
    per_token = max(model.vocab_size, spec.reference_elements(shape.seq_len)[1])
    tokens = max(shape.tokens, in_a_cell)
    activations = _FP32 * tokens * per_token * _ACTIVATION_COPIES
    # The inputs of every block, for the reference, the control and ten swaps.
    boundaries = _FP32 * tokens * model.width * model.layers * 12
    resident = itemsize * spec.parameter_count + (_FP32 - itemsize) * spec.embedding.size
    device = max(_DEVICE_COPIES * block + activations, resident + _DEVICE_COPIES // 2 * block)
    host = _widening(plan) * (_HOST_COPIES * block + activations) + boundaries
    per_pass = spec.flops_per_token(shape.seq_len)
    return Cost(
        # Invariance takes the model through each cell about one and a half times.
        flops=per_pass * (3 * shape.tokens + 1.5 * len(CELLS) * in_a_cell),
        # The reference and the control each replay the ops, the blocks and the whole.
        reference_flops=6 * per_pass * shape.tokens,
        reference_bytes=_FP32 * _PASSES_TO_MEASURE * 3 * spec.parameter_count,
        reference_device=HOST,
        device_bytes=int(device),
        host_bytes=int(max(host, device) if plan.backend.device.type == "cpu" else host),
    )


def real_size_cost(plan: Plan, block: BlockSpec, shape: Shape) -> Cost:
    """The cost of one kind of block in the cell `real_size`, with one draw of inputs."""
    config, itemsize, tokens = plan.config, DTYPES[plan.precision].itemsize, shape.tokens
    spec, device = model_spec(config.model), shadow_device(config.shadow.device, plan.backend)
    piece, sides = elements_at_once(device), 1 if itemsize == _FP32 else 2
    linears, composite, scores, kept = 0.0, 0.0, 0, tokens * spec.saved_bytes(block, itemsize)
    if block.role == "layer":
        linears = 6.0 * tokens * block.multiplied_size
        # The reference computes masked scores too.
        composite = 2 * tokens * (spec.flops_per_token(shape.seq_len) - spec.flops_per_token(1)) / len(spec.layers)
        scores = tokens * (spec.reference_elements(shape.seq_len)[1] - spec.reference_elements(0)[1])
        # A kernel that takes no segments is given a mask.
        kept += tokens * shape.seq_len * shape.documents
    elif block.role == "head":
        composite, scores = 6.0 * tokens * block.size, tokens * shape.vocabulary
        # Of a head in chunks, a few calls of each kind are recorded, each with its logits and the weight.
        chunk = scores if config.exact else min(scores, plan.ops().logits_per_chunk)
        calls = load_contract().sampling.alike_calls if chunk < scores else 1
        kept += calls * (itemsize * block.size + 2 * _FP32 * chunk)
    stream = _FP32 * tokens * config.model.width
    peak = 4 * kept + 6 * stream + 9 * _FP32 * block.size + 12 * _FP32 * min(piece, scores)
    # What is made up on the host, and later a failed call's capsule.
    host = 2 * (kept + 5 * (stream + _FP32 * block.size))
    return Cost(
        flops=(3 if config.exact else 2) * (linears + composite),
        # Attention and the head are replayed as an op and in the block, and each piece's forward pass twice.
        reference_flops=(1 + sides) * linears + 2 * sides * composite * 4 / 3,
        reference_bytes=_PASSES_TO_MEASURE * (2 * kept + 4 * stream + 2 * _FP32 * block.size)
        + _PASSES_OVER_SCORES * 2 * sides * _FP32 * scores,
        reference_device=device,
        device_bytes=peak,
        host_bytes=int(_widening(plan) * peak) if device.type == "cpu" else host,
    )


def _widening(plan: Plan) -> float:
    """On the host, FP32 is judged against FP64."""
    return 1.5 if plan.precision == "fp32" else 1.0


class Machine:
    """This rank's free memory and measured speed. The backend must have been started."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._rates = plan, functools.cache(self._measure)

    def why_not(self, cost: Cost, share_of_timeout: float) -> str | None:
        """Why a part cannot be afforded, and what to do about it. None if it can."""
        backend = self._plan.backend
        memory = backend.memory()
        for place, needed, free in (
            ("device", cost.device_bytes, memory.free_bytes if memory and backend.device.type != "cpu" else None),
            ("host", cost.host_bytes, memory_budget(1.0)),
        ):
            if free is not None and needed > free:
                return f"That needs about {in_bytes(needed)} on the {place}, and {in_bytes(free)} are free."
        if cost.flops < _SMALL_FLOPS:
            return None
        seconds = self.seconds(cost)
        if seconds <= share_of_timeout * self._plan.config.timeout:
            return None
        # With room for another measurement of the speed.
        enough = 100 * math.ceil(1.5 * seconds / share_of_timeout / 100)
        return f"That would take about {math.ceil(seconds / 60):,} min here. Set timeout={enough} to allow it."

    def seconds(self, cost: Cost) -> float:
        work = (cost.flops, cost.reference_flops, cost.reference_bytes)
        return sum(amount / rate for amount, rate in zip(work, self._rates(cost.reference_device), strict=True))

    def _measure(self, device: torch.device) -> tuple[float, float, float]:
        """The FLOP/s of the backend's matmul and of FP32's on `device`, and the bytes a second of a sum there."""
        backend, ops = self._plan.backend, self._plan.ops()
        with backend.full_precision():
            own = reference = self._rate(lambda x: x @ x.T, lambda side: 2 * side**3, device)
        # A kernel that raises fails its rows later.
        with suppress(Exception):
            dtype = DTYPES[self._plan.precision]
            own = self._rate(lambda x: ops.linear(x, x), lambda side: 2 * side**3, backend.device, dtype)
        return own, reference, self._rate(lambda x: x + x, lambda side: 3 * _FP32 * side**2, device)

    def _rate(
        self,
        kernel: Callable[[Tensor], Tensor],
        work: Callable[[int], int],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> float:
        """The most work a second on square matrices, which grow until a call takes long enough to time."""
        best = 0.0
        for side in _PROBE_SIDES:
            x, times = torch.ones(side, side, dtype=dtype, device=device), []
            # The first call of a shape may compile, and any may be interrupted.
            for _ in range(3):
                self._plan.backend.synchronize()
                start = time.perf_counter()
                kernel(x)
                self._plan.backend.synchronize()
                times.append(time.perf_counter() - start)
            best = max(best, work(side) / min(times))
            if min(times) > _PROBE_SECONDS or side**2 >= elements_at_once(device):
                break
        return best

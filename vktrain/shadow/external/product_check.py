"""Judges torchao's quantized products as the ops `quantize` and `scaled_matmul`, like those of vktrain's own model."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata

import torch
from torch import Tensor, nn

from vktrain.backend import BF16, FP32, Accumulator, Backend, OpFormats
from vktrain.backend.discovery import GROUP
from vktrain.backend.formats import DTYPE_NAMES
from vktrain.config.schema import ModelConfig
from vktrain.errors import describe
from vktrain.model.quantized import OPERANDS, Result
from vktrain.numerics.call import HOST, Call
from vktrain.numerics.call_site import CallSite, ReplayResult, replay_trusted
from vktrain.numerics.contract import Contract
from vktrain.numerics.judge import Judge
from vktrain.numerics.messages import stale_weight
from vktrain.numerics.products import is_stale
from vktrain.numerics.short_sums import settled
from vktrain.record.schema import Observation
from vktrain.shadow.external import tf32
from vktrain.shadow.external.pytree import CannotCheckError
from vktrain.shadow.external.torchao_internals import TorchaoOp, ops_of, values_and_scales


@dataclass(frozen=True)
class Suspect:
    """A call that exceeded a limit, in these observations."""

    op: TorchaoOp
    device: torch.device
    replayed: ReplayResult
    exceeded: list[Observation]


@dataclass(frozen=True)
class Multiplication:
    """A call of `torch.mm` within a quantized linear."""

    a_MK: Tensor
    b_KN: Tensor
    result_MN: Tensor


class ProductCheck:
    """Gathers the results of one step. `is_anchored`: the host recomputes slices of what the device replays."""

    def __init__(self, contract: Contract, is_anchored: bool = True) -> None:
        self.observations: list[Observation] = []
        #: The worst call of each op, in each direction.
        self.suspects: dict[tuple[str, bool], Suspect] = {}
        #: The parts that were judged, and for those that could not be, why.
        self.judged: set[str] = set()
        self.unjudged: dict[str, str] = {}
        self._contract, self._is_anchored = contract, is_anchored

    def judge(
        self, where: str, linear: nn.Module, name: Result, sources: tuple[Tensor, Tensor | None], made: Multiplication
    ) -> None:
        """Judges a product of two matrices, whose rows run along its sum. One that came quantized has no source."""
        *quantizers, matmul = ops_of(linear, name, OPERANDS[name], DTYPE_NAMES[made.result_MN.dtype])
        (a, a_scales), (b, b_scales) = operands = values_and_scales(made.a_MK), values_and_scales(made.b_KN, True)
        for op, source, (values, scales) in zip(quantizers, sources, operands, strict=True):
            if source is not None:
                self.judge_quantizer(where, op, Call({"x": source}, (), {"out": values, "scales": scales}))
        with self._part(f"the scaled matmul of {where}"):
            if any(s.shape[0] not in (1, len(v)) or (s.shape[1] > 1 and matmul.scaling != "mx") for v, s in operands):
                raise CannotCheckError("its scales do not run along its sum")
            is_exact = all(str(op.scaling).endswith(("pow2", "mx")) for op in quantizers)
            if matmul.emulate and not is_exact and tf32.MATMULS in tf32.allowed(a.device, linear):
                raise CannotCheckError("emulate=True multiplies in FP32, for which PyTorch's flags allow TF32")
            inputs = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales}
            self._judge(where, matmul, Call(inputs, (), {"out": made.result_MN}))

    def judge_quantizer(self, where: str, op: TorchaoOp, call: Call) -> None:
        with self._part(f"the quantizer of {where}"):
            if not (op.numbers and op.scaling):
                raise CannotCheckError("vktrain has no recipe for its format, or for the way it rounds its scales")
            self._judge(where, op, call)

    def _judge(self, where: str, op: TorchaoOp, call: Call) -> None:
        device, contract = call.outputs["out"].device, self._contract
        judgment = Judge(_Device(device, op), device).whole(_site(where, op), call, self._is_anchored)
        seen = _settled(op, judgment.suspect, judgment.observations) if judgment.suspect else judgment.observations
        if judgment.suspect and any(map(contract.exceeded_by, seen)):
            seen = [replace(one, says=stale_weight(one)) for one in seen] if _is_stale(op, call) else seen
            key, score = (op.op, op.product == "out"), max(map(contract.score, seen))
            if key not in self.suspects or score > max(map(contract.score, self.suspects[key].exceeded)):
                # A weight is still the live one, which the update will change.
                kept = replace(call, inputs={name: t.to(HOST, copy=True) for name, t in call.inputs.items()})
                outputs = {name: t.to(HOST, copy=True) for name, t in call.outputs.items()}
                replayed = replace(judgment.suspect, call=replace(kept, outputs=outputs)).to(HOST)
                self.suspects[key] = Suspect(op, device, replayed, list(filter(contract.exceeded_by, seen)))
        self.observations += seen

    @contextmanager
    def _part(self, part: str) -> Iterator[None]:
        try:
            yield
            self.judged.add(part)
        except Exception as error:
            self.unjudged[part] = reason_for(error)


def replay_on_host(
    where: str, op: TorchaoOp, call: Call, device: torch.device
) -> tuple[ReplayResult, list[Observation]]:
    """The replay of a call that `device` has made, and its observations."""
    replayed = replay_trusted(_site(where, op), call, _Device(device, op).formats)
    return replayed, _settled(op, replayed, replayed.observations())


def reason_for(error: Exception) -> str:
    """Why a quantized linear was not checked."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the check of its quantized products did not fit in the device's memory"
    if isinstance(error, CannotCheckError):
        return str(error)
    return f"its quantized products cannot be read ({describe(error).splitlines()[0]})"


@functools.cache
def declared_accumulator(device: torch.device, dtype: torch.dtype) -> Accumulator | None:
    """The short accumulator that the backend for this kind of device declares, if any."""
    # Not `load_backend`, which also refuses setups that only vktrain's own trainer cannot use.
    for entry in metadata.entry_points(group=GROUP, name=device.type):
        if declared := entry.load()().formats("scaled_matmul", dtype):
            return declared.accumulator
    return None


class _Device(Backend):
    """The loop's device, with the formats in which it computes one op of torchao's."""

    def __init__(self, device: torch.device, op: TorchaoOp) -> None:
        self.device, self._op = device, op

    def formats(self, op: str, dtype: torch.dtype) -> OpFormats | None:
        if op != "scaled_matmul" or self._op.emulate:
            return None
        accumulator = declared_accumulator(self.device, dtype)
        if accumulator and self._op.use_fast_accum:
            accumulator = replace(accumulator, terms=None)
        # With scales by row, torchao takes a result in BF16, whichever dtype it returns.
        return OpFormats(FP32, BF16 if self._op.scaling == "row" else FP32, accumulator)


def _site(where: str, op: TorchaoOp) -> CallSite:
    how = {"numbers": str(op.numbers), "scaling": str(op.scaling)} if op.op == "quantize" else {"dtype": op.dtype}
    # An op on its own asks nothing of a model or of a run's precision.
    return CallSite(ModelConfig(), "fp32", where, op.op, constants={**how}, product=op.product, operand=op.operand)


def _settled(op: TorchaoOp, replayed: ReplayResult, observations: list[Observation]) -> list[Observation]:
    """A call's observations, after a closer look at what an honest kernel may do, if they exceed a limit."""
    if op.op != "scaled_matmul":
        return observations

    def observe(part: ReplayResult) -> list[Observation]:
        return _with_second_rounding(op, part.call, part.observations())

    tile = settled(replayed, observe)
    return _with_second_rounding(op, replayed.call, observations) if tile is replayed else observe(tile)


def _with_second_rounding(op: TorchaoOp, call: Call, observations: list[Observation]) -> list[Observation]:
    """Allows for torchao's scaling of rows after the matmul, which rounds again unless the scales are powers of 2."""
    if op.scaling != "row" or op.emulate or op.use_fast_accum:
        return observations
    if all((call.inputs[name].frexp().mantissa == 0.5).all() for name in ("a_scales", "b_scales")):
        return observations
    return [
        replace(seen, figures=replace(seen.figures, control_error=math.sqrt(2) * seen.figures.control_error))
        for seen in observations
    ]


def _is_stale(op: TorchaoOp, call: Call) -> bool:
    """Whether the call holds a weight's values that torchao does not make of that weight now."""
    device = call.outputs["out"].device
    if op.operand != "weight":
        return False
    # A kernel that rounds at random must find the generators as it left them.
    with suppress(Exception), torch.random.fork_rng([] if device == HOST else [device], device_type=device.type):
        return is_stale(call, lambda inputs: op(**inputs))
    return False

"""A control for FP8 products that sums as a short accumulator does, for the calls that the contract's estimate misses.

Each term is cut to a multiple of the running sum's last bit. Where that sum is long, as with `use_fast_accum`, what it
loses depends on the data: a trained model has many small terms of one sign, and the result may even come out too large.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vktrain.backend import Accumulator
from vktrain.numerics.call import HOST, Call, Results
from vktrain.numerics.call_site import ReplayResult, replay_trusted
from vktrain.numerics.contract import load_contract
from vktrain.numerics.rounding import round_to
from vktrain.record.schema import Observation

# The terms that a tensor core aligns and adds at once.
_DEPTH = 32


def settled(
    replayed: ReplayResult, observe: Callable[[ReplayResult], list[Observation]] = ReplayResult.observations
) -> ReplayResult:
    """The replay, or that of its worst tile if it is beyond the estimate and a short sum explains that."""
    inputs, contract = replayed.call.inputs, load_contract()
    if replayed.site.op != "scaled_matmul" or inputs["a_scales"].shape[1] > 1:
        return replayed
    declared = replayed.formats("scaled_matmul", inputs["a"].dtype)
    if not (declared and declared.accumulator):
        return replayed
    if not any(s.figures.standing == "measured" and contract.exceeded_by(s) for s in observe(replayed)):
        return replayed
    tiles = _summed_short(replayed, declared.accumulator, contract.sampling.spot_slice)
    return next((tile for tile in tiles if not any(map(contract.exceeded_by, observe(tile)))), replayed)


def _summed_short(replayed: ReplayResult, accumulator: Accumulator, side: int) -> Iterator[ReplayResult]:
    """A tile of a `scaled_matmul` that has its worst rows and columns, with a control for each direction of the sum."""
    inputs, got, right = replayed.call.inputs, replayed.call.outputs["out"], replayed.reference.outputs["out"]
    errors, energies = (got.to(right) - right).square_().nan_to_num_(1e30, 1e30), right.square()
    rows, columns = (_worst(errors.sum(axis), energies.sum(axis), side) for axis in (1, 0))
    tile = {}
    for name, at in (("a", rows), ("b", columns)):
        # Few kernels take FP8.
        tile[name] = inputs[name].view(torch.uint8)[at].view(inputs[name].dtype)
        tile[f"{name}_scales"] = inputs[f"{name}_scales"].expand(len(inputs[name]), 1)[at]
    call = Call(tile, (), {"out": got[rows][:, columns]}).to(HOST)
    exact = replay_trusted(replayed.site, call, replayed.formats)
    a_MK, b_NK = (call.inputs[name].float() for name in "ab")
    declared = replayed.formats("scaled_matmul", tile["a"].dtype)
    for a, b in ((a_MK, b_NK), (a_MK.flip(1), b_NK.flip(1))):
        size = accumulator.terms or a.shape[1]
        parts = zip(a.split(size, 1), b.split(size, 1), strict=True)
        total = sum(_short_product(*part, accumulator.mantissa_bits) for part in parts)
        control = total * call.inputs["a_scales"] * call.inputs["b_scales"].T
        control = (round_to(control, declared.result) if declared else control).to(got.dtype)
        yield replace(exact, control=Results({"out": control}, {}))


def _worst(errors: Tensor, energies: Tensor, count: int) -> Tensor:
    """Up to `count` indices: those with the most error, those with the most for their size, and some from all over."""
    third = min(len(errors), count // 3)
    spread = torch.linspace(0, len(errors) - 1, third if len(errors) > count else len(errors), device=errors.device)
    relative = (errors / energies).nan_to_num(0)
    return torch.cat((errors.topk(third).indices, relative.topk(third).indices, spread.round().long())).unique()


def _short_product(a_MK: Tensor, b_NK: Tensor, bits: int) -> Tensor:
    """a @ b.T, with each term and each sum cut toward zero. FP32 holds every step of that exactly."""

    def last_bit(magnitudes: Tensor) -> Tensor:
        return (magnitudes.frexp().exponent - 1 - bits).float().exp2()

    sum_MN = a_MK.new_zeros(len(a_MK), len(b_NK))
    for a_MD, b_ND in zip(a_MK.split(_DEPTH, 1), b_NK.split(_DEPTH, 1), strict=True):
        terms_MND = a_MD[:, None] * b_ND
        unit_MN = last_bit(torch.maximum(terms_MND.abs().amax(2), sum_MN.abs()))
        sum_MN = (terms_MND.div_(unit_MN[..., None]).trunc_().sum(2) + (sum_MN / unit_MN).trunc()) * unit_MN
        sum_MN = (sum_MN / last_bit(sum_MN)).trunc() * last_bit(sum_MN)
    return sum_MN

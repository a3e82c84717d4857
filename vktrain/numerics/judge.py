"""Judges a recorded call on the device, without letting the chip grade itself unseen.

The device replays the whole call in FP32. The host replays small slices of it, and has the last word on a call that
exceeds a limit: on all of it where that is affordable, and else on its worst rows.
"""

import math
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from vktrain.backend import Backend
from vktrain.numerics.call import HOST, Call
from vktrain.numerics.call_site import CallSite, ReplayResult, replay_trusted
from vktrain.numerics.contract import load_contract
from vktrain.numerics.locate import worst_index
from vktrain.numerics.metrics import aligned
from vktrain.numerics.ops import OPS
from vktrain.numerics.short_sums import settled
from vktrain.numerics.slices import Picker, slices
from vktrain.record.schema import Observation


@dataclass(frozen=True)
class Judgment:
    """A call's observations, and its replay if any of them exceeds a limit."""

    observations: list[Observation]
    suspect: ReplayResult | None = None


class Judge:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self._device, self._contract = backend, device, load_contract()
        self._rng = random.Random(0)

    def spot(self, site: CallSite, call: Call) -> Judgment:
        """Judges slices of a large op call, and all of it only if one of them exceeds a limit."""
        sampling = self._contract.sampling
        # A slice has one expert, and any other may be wrong alone.
        if site.op and not OPS[site.op].picks and _elements(call) > sampling.spot_whole_elements:
            seen = self._of_slices(site, call, self._device, sampling.spot_slice)
            if not self._exceeded(seen):
                return Judgment(seen)
        return self.whole(site, call, anchored=False)

    def whole(self, site: CallSite, call: Call, anchored: bool = True) -> Judgment:
        sampling = self._contract.sampling
        # On a CPU, the FP32 reference of a 16-bit call is the host's already.
        host_knows_more = self._device != HOST or site.dtype(call) == torch.float32
        if anchored and _flops(site, call) <= sampling.host_always_flops:
            return self._judgment(self._replay(site, call, HOST, quick=False))
        replayed = self._replay(site, call, self._device, quick=True)
        seen = replayed.observations()
        sampled = self._of_slices(site, call, HOST, sampling.host_slice) if anchored and host_knows_more else []
        if not self._exceeded(seen + sampled):
            return Judgment(seen)
        if not host_knows_more:
            return Judgment(seen, replayed)
        if self._device == HOST or _flops(site, call) <= sampling.host_most_flops:
            del replayed
            return self._judgment(self._replay(site, call, HOST, quick=False))
        return self._confirmed(replayed, seen, sampled)

    def _confirmed(self, replayed: ReplayResult, seen: list[Observation], sampled: list[Observation]) -> Judgment:
        """The device's observations, corrected by the host's of the rows where each result is most wrong."""
        got, reference = replayed.call.results(), replayed.reference
        worst = {
            name: worst_index(*tensors)
            for name, one, (_, _, tensors) in zip(
                [*got.outputs, *got.gradients], seen, aligned(got, reference), strict=True
            )
            if self._contract.exceeded_by(one) and tensors[0].shape == tensors[1].shape
        }
        sampled = sampled + self._of_slices(
            replayed.site, replayed.call, HOST, self._contract.sampling.spot_slice, worst
        )
        corrected = []
        for one in seen:
            for sample in (sample for sample in sampled if sample.tensor == one.tensor):
                if replayed.control is reference and replayed.site.op != "quantize":
                    # Only the host can tell what FP32 itself explains. Candidate and reference each have that error.
                    error, peak = (
                        math.sqrt(2) * x for x in (sample.figures.control_error, sample.figures.control_peak)
                    )
                    one = replace(one, figures=replace(one.figures, control_error=error, control_peak=peak))
                # The chip may be as wrong in the reference as in the candidate.
                if self._contract.score(sample) >= max(self._contract.alarm, self._contract.score(one)):
                    one = sample
            corrected.append(one)
        return Judgment(corrected, replayed if self._exceeded(corrected) else None)

    def _of_slices(
        self, site: CallSite, call: Call, device: torch.device, size: int, worst: Mapping[str, tuple[int, ...]] = {}
    ) -> list[Observation]:
        # A block is made of ops, and the head's slice would need its whole weight.
        if not site.op or (site.op == "linear_logprobs" and device != self._device):
            return []
        if call.outputs["out"].ndim == 0 or any(call.inputs[n].shape != g.shape for n, g in call.gradients.items()):
            return []
        parts = slices(site.op, call, Picker(size, self._rng, worst))
        quick = size == self._contract.sampling.spot_slice and not worst
        return [seen for part in parts for seen in self._replay(site, part, device, quick).observations()]

    def _replay(self, site: CallSite, call: Call, device: torch.device, quick: bool) -> ReplayResult:
        with self._backend.full_precision(), idle_cores(self._backend):
            return settled(replay_trusted(site, call.to(device), self._backend.formats, device, quick))

    def _judgment(self, replayed: ReplayResult) -> Judgment:
        seen = replayed.observations()
        return Judgment(seen, replayed if self._exceeded(seen) else None)

    def _exceeded(self, observations: list[Observation]) -> bool:
        return any(map(self._contract.exceeded_by, observations))


@contextmanager
def idle_cores(backend: Backend) -> Iterator[None]:
    """Gives the host this rank's share of the cores. torchrun leaves it one thread, as the device does the work."""
    threads = torch.get_num_threads()
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if backend.device == HOST or share <= threads:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _elements(call: Call) -> int:
    return sum(tensor.numel() for group in (call.inputs, call.outputs) for tensor in group.values())


def _flops(site: CallSite, call: Call) -> float:
    """Roughly the work of one pass forward and backward, with an elementwise operation counted as ten."""
    if not site.per_token:
        terms = call.inputs[site.arguments[0]].shape[-1] * (site.op != "quantize")
        return (6.0 if call.gradients else 2.0) * terms * call.outputs["out"].numel() + 30 * _elements(call)
    first = call.inputs[site.per_token[0]]
    tokens = first.numel() // (first.shape[-1] if first.is_floating_point() else 1)
    others = {*site.arguments, *site.per_token} - {"weight"}
    weights = sum(t.numel() for name, t in call.inputs.items() if name not in others)
    keys = min(first.shape[-2], float(site.constants.get("window", math.inf))) if site.mixes_tokens else 0
    return 6.0 * (tokens * weights * first.is_floating_point() + first.numel() * keys) + 100 * _elements(call)

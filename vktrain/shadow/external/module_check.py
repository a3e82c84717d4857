"""Judges one recorded module call against the reference and the control.

A small call is replayed on the host. A large one is replayed in FP32 on the device, anchored by samples on the host,
and gets a control only if one rounding does not explain its error. The host has the last word on what exceeds a limit.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vktrain.errors import describe
from vktrain.numerics.call import HOST, Results
from vktrain.numerics.contract import Contract
from vktrain.numerics.metrics import aligned, measure
from vktrain.record.schema import Direction, ErrorMetrics, Observation
from vktrain.shadow.external.anchor import HostAnchor
from vktrain.shadow.external.comparable import comparable, in_lowest_precision
from vktrain.shadow.external.coverage import is_real_or_complex
from vktrain.shadow.external.draws import NEW_MASKS, NOT_REPEATED, NewMasksError
from vktrain.shadow.external.module_replay import ModuleReplay
from vktrain.shadow.external.non_smooth import Choices, perturb, perturbation_seeds
from vktrain.shadow.external.product_check import replay_on_host
from vktrain.shadow.external.pytree import CannotCheckError
from vktrain.shadow.external.replay_modes import ReplayBounds, ReplayMode
from vktrain.shadow.external.torchao_internals import TorchaoCall


@dataclass(frozen=True)
class ReplaySide:
    """The results of one replay, and the mode that it ran in."""

    results: Results
    mode: ReplayMode


@dataclass(frozen=True)
class ModuleJudgment:
    observations: list[Observation]
    reference: ReplaySide | None = None
    control: ReplaySide | None = None


class ModuleCheck:
    def __init__(self, contract: Contract, bounds: ReplayBounds) -> None:
        #: The kinds of product that a control computed in TF32.
        self.used_tf32: set[str] = set()
        self.bounds, self.anchor, self._contract = bounds, HostAnchor(contract), contract

    def judge(self, replay: ModuleReplay) -> ModuleJudgment:
        site, draws = replay.site, replay.site.draws
        if not any(map(is_real_or_complex, replay.call.outputs.values())):
            raise CannotCheckError("it returns no floating-point tensor")
        try:
            judgment = self._judge(replay)
        except NewMasksError:
            says = NEW_MASKS.format(site.where if site.path else "the model")
            return ModuleJudgment([_broken("recomputation", site.where, says)])
        except CannotCheckError:
            raise
        except torch.OutOfMemoryError:
            raise CannotCheckError("its replay did not fit in the device's memory") from None
        except Exception as error:
            raise CannotCheckError(f"it cannot run on the host ({describe(error).splitlines()[0]})") from error
        # A compiler draws its masks in a way of its own.
        if draws.were_drawn and (site.is_compiled or not draws.are_repeated) and self._exceeds(judgment):
            raise CannotCheckError(NOT_REPEATED)
        for expected, kept, size in draws.kept_shares:
            # The few elements are for a rare outcome, whose count is far from normal.
            noise = math.sqrt(expected * (1 - expected) / size) + 1 / size
            if abs(kept - expected) > self._contract.alarm * self._contract.slope_standard_errors * noise:
                says = f"dropout in {site.where} kept {kept:.1%} of its elements, and should keep {expected:.1%}."
                judgment.observations.append(_broken("dropout", site.where, says))
        return judgment

    def gross_errors(self, replay: ModuleReplay, rerun: Results) -> list[Observation]:
        """The results whose errors are a finding even beside those of `rerun`, which rounds as coarsely."""
        reference, contract = self._run(replay, replay.site.device, torch.float32), self._contract
        if reference.mode.has_non_smooth_ops:
            return []
        observations = self._measure(replay, reference, ReplaySide(rerun, reference.mode))
        # In a few elements, the rerun's error may be small by chance, and no floor is made for 8 bits.
        telling = (seen for seen in observations if seen.figures.elements > contract.few_elements**4)
        return [seen for seen in telling if contract.score(seen) >= contract.alarm]

    def on_host(self, replay: ModuleReplay) -> ModuleJudgment:
        if isinstance(replay.module, TorchaoCall):
            site, mode = replay.site, ReplayMode(replay.site, HOST, None, self.bounds)
            replayed, observations = replay_on_host(site.where, replay.module.op_itself, replay.call, site.device)
            return ModuleJudgment(
                observations, ReplaySide(replayed.reference, mode), ReplaySide(replayed.control, mode)
            )
        control = self._run(replay, HOST, None)
        if not control.mode.low_dtype:
            # Not all code runs in FP64. The contract's floor then stands in for the control's error.
            with suppress(Exception):
                return self._against(replay, self._run(replay, HOST, torch.float64), control)
        return self._against(replay, self._run(replay, HOST, torch.float32), control)

    def _judge(self, replay: ModuleReplay) -> ModuleJudgment:
        site, call, sampling = replay.site, replay.call, self._contract.sampling
        tensors = [*call.inputs.values(), *call.outputs.values()]
        is_small = sum(map(Tensor.numel, tensors)) <= sampling.spot_whole_elements
        is_remote = site.device != HOST
        # Masks must be drawn on the device, and DTensor moves tensors to that of its mesh.
        needs_device = is_remote and (site.draws.were_drawn or bool(site.input_layouts))
        if (is_small and not needs_device) or any(tensor.dtype == torch.float64 for tensor in tensors):
            return self.on_host(replay)
        is_rounded = site.autocast is not None or any(t.is_floating_point() and t.itemsize < 4 for t in tensors)
        host_knows_more = is_remote or not is_rounded
        self.anchor.agrees = True
        try:
            judgment = self._on_device(replay, self.anchor if host_knows_more else None)
        except (CannotCheckError, NewMasksError, torch.OutOfMemoryError):
            raise
        except Exception:
            # The device may lack an FP32 kernel.
            return self.on_host(replay)
        assert judgment.reference
        if self.anchor.agrees and not (is_remote and replay.has_own_kernels):
            is_dear = is_rounded and judgment.reference.mode.flops > sampling.host_most_flops
            if not self._exceeds(judgment) or not host_knows_more or is_dear or (is_remote and site.input_layouts):
                return judgment
        del judgment
        return self.on_host(replay)

    def _on_device(self, replay: ModuleReplay, anchor: HostAnchor | None) -> ModuleJudgment:
        site = replay.site
        control = self._run(replay, site.device, None) if site.draws.were_drawn else None
        reference = self._run(replay, site.device, torch.float32, anchor)
        if control is None:
            judgment = ModuleJudgment(self._measure(replay, reference, None), reference)
            if not self._exceeds(judgment) and all(s.figures.standing == "measured" for s in judgment.observations):
                return judgment
        return self._against(replay, reference, control or self._run(replay, site.device, None))

    def _against(self, replay: ModuleReplay, reference: ReplaySide, control: ReplaySide) -> ModuleJudgment:
        contract, mode = self._contract, control.mode
        self.used_tf32 |= mode.used_tf32
        observations = {(seen.direction, seen.tensor): seen for seen in self._measure(replay, reference, control)}
        others = self._other_roundings(replay, reference) if mode.has_non_smooth_ops else iter(())
        while any(map(contract.exceeded_by, observations.values())) and (sides := next(others, None)):
            for seen in self._measure(replay, *sides):
                key = seen.direction, seen.tensor
                if key in observations and self._score(seen) < self._score(observations[key]):
                    observations[key] = seen
        return ModuleJudgment(list(observations.values()), reference, control)

    def _other_roundings(self, replay: ModuleReplay, reference: ReplaySide) -> Iterator[tuple[ReplaySide, ReplaySide]]:
        """References and controls in which non-smooth ops have fallen otherwise."""
        limits, device = self._contract.external, reference.mode.device

        def run(dtype: torch.dtype | None, **how: Any) -> ReplaySide:
            mode = ReplayMode(replay.site, device, dtype, self.bounds, **how)
            return ReplaySide(replay.run(mode), mode)

        choices = Choices(self.bounds.live, limits.near_tie)
        # The live code may not run outside the loop.
        with suppress(Exception):
            replay.rerun_forward(choices)
        if choices.made:
            yield run(reference.mode.high_dtype, choices=choices), run(None, choices=choices)
        for seed in perturbation_seeds(limits):
            yield reference, run(None, perturb=partial(perturb, seed=seed, fp32_ulps=limits.fp32_perturbation))

    def _run(
        self, replay: ModuleReplay, device: torch.device, dtype: torch.dtype | None, anchor: HostAnchor | None = None
    ) -> ReplaySide:
        mode = ReplayMode(replay.site, device, dtype, self.bounds, anchor)
        return ReplaySide(replay.run(mode), mode)

    def _measure(self, replay: ModuleReplay, reference: ReplaySide, control: ReplaySide | None) -> list[Observation]:
        """The live results' errors. With no control, the reference is rounded once to stand for it."""
        site, observations = replay.site, list[Observation]()
        low_dtype = control.mode.low_dtype if control else None
        for direction, tensor, (got, right, rounded) in self._triples(replay, reference, control or reference):
            got = got.to(right.device)
            metrics = measure(got, right, rounded if control else right.to(got.dtype))
            metrics = in_lowest_precision(metrics, low_dtype, self._contract)
            if site.check == "step":
                name = tensor[2:-1] if tensor.startswith("d[") else tensor.removeprefix("d")
                tensor = f"model's output ({tensor})" if direction == "forward" else f"gradient of {name}"
            observations.append(Observation(site.check, site.op, direction, site.where, tensor, metrics))
        return observations

    def _triples(self, replay: ModuleReplay, *sides: ReplaySide) -> Iterator[tuple[Direction, str, list[Tensor]]]:
        got = replay.call.results().to(sides[0].mode.device)
        results = comparable(got, *(side.results for side in sides))
        if not results[0].outputs:
            raise CannotCheckError("the reference's module returns other things")
        yield from aligned(*results)
        for count, (number, right) in enumerate(sides[0].mode.answers.sent.items(), 1):
            exchange = replay.site.exchanges[number]
            if number not in sides[1].mode.answers.sent:
                raise CannotCheckError("its replays do not agree on what it sent to other ranks")
            if right.is_floating_point():
                direction: Direction = "backward" if exchange.is_backward else "forward"
                tensors = [exchange.sent, right, sides[1].mode.answers.sent[number]]
                yield direction, f"what it sent to {exchange.name} {count}", tensors

    def _exceeds(self, judgment: ModuleJudgment) -> bool:
        return any(map(self._contract.exceeded_by, judgment.observations))

    def _score(self, seen: Observation) -> float:
        return max(self._contract.scores(seen).values(), default=math.inf)


def _broken(op: str, where: str, says: str) -> Observation:
    return Observation("op", op, "forward", where, "mask", ErrorMetrics("broken"), says=says)

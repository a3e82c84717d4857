"""`block`: the block that really ran, compiled or not. `op`: each op in an eager rerun of that block."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from vktrain.backend import Ops
from vktrain.backend.ops import OP_NAMES
from vktrain.model.decoder import Block
from vktrain.shadow.call import Call, Results, replay
from vktrain.shadow.checks.base import Check
from vktrain.shadow.contract import Contract
from vktrain.shadow.figures import Observation
from vktrain.shadow.setting import Setting
from vktrain.shadow.subject import Judged, Subject, argument_names, block_outputs, judge, op_argument_names
from vktrain.shadow.tap import Tap
from vktrain.train.loop import Step


class CallCheck(Check):
    name = "block"
    share = 0.55

    def __init__(self, setting: Setting, contract: Contract) -> None:
        super().__init__(setting)
        #: This step's calls that exceeded a limit, by (block, op, call), in case they need a capsule.
        self.suspects: dict[tuple[str, str | None, int], Judged] = {}
        #: For each suspect block, whether its eager rerun exceeded a limit too.
        self.rerun_failed: dict[str, bool] = {}
        self._contract = contract
        self._taps: dict[str, Tap] = {}
        self._visits: Counter[str] = Counter()

    def before_step(self, step: Step, parts: Sequence[str], hooks: ExitStack) -> None:
        passes = len(step.micro_batches)
        for name in parts:
            # Visits alternate between the ends of the step, since the last pass is the one with padding.
            visit = self._visits[name] % passes
            self._record(name, passes - 1 - visit // 2 if visit % 2 else visit // 2, hooks)

    def before_update(self, step: Step, parts: Sequence[str], loss: Tensor) -> list[Observation]:
        self._visits.update(parts)
        blocks = self.setting.engine.model.blocks
        return [seen for name in parts for seen in self._check(name, blocks[name], self._taps.pop(name).close())]

    def forget(self) -> None:
        self._taps, self.suspects, self.rerun_failed = {}, {}, {}

    def _record(self, name: str, wanted_pass: int, hooks: ExitStack) -> None:
        passes_seen = 0

        def before(block: Any, arguments: tuple[Tensor, ...]) -> None:
            if passes_seen == wanted_pass:
                inputs = dict(zip(argument_names(name), arguments, strict=True)) | dict(block.named_parameters())
                self._taps[name] = Tap(inputs, partial(self.setting.clock.pause_for, self.name))

        def after(block: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            nonlocal passes_seen
            if passes_seen == wanted_pass:
                self._taps[name].returned(block_outputs(output, arguments, block.using.dtype))
            passes_seen += 1

        block = self.setting.engine.model.blocks[name]
        hooks.enter_context(block.register_forward_pre_hook(before))
        hooks.enter_context(block.register_forward_hook(after))

    def _check(self, name: str, block: Block, call: Call) -> list[Observation]:
        setting = self.setting
        subject = Subject(setting.config.model, setting.precision, name)
        spy = _Spy(block.using.ops, subject)
        rerun = replay(subject.function(spy.ops), call, setting.backend.device)
        observations = []
        while spy.taps:
            op, tap = spy.taps.pop(0)
            observations += self._observe(op, tap.close())
        compiled = block.training_function is not block.eager
        return observations + self._observe(replace(subject, compiled=compiled), call, rerun)

    def _observe(self, subject: Subject, call: Call, rerun: Results | None = None) -> list[Observation]:
        with self.setting.backend.full_precision():
            judged = judge(subject, call, self.setting.backend.formats)
        observations = judged.observations()
        if any(map(self._contract.exceeded_by, observations)):
            self.suspects[subject.where, subject.op, subject.call] = judged
            if rerun:
                self.rerun_failed[subject.where] = any(map(self._contract.exceeded_by, judged.observations(rerun)))
        return observations


class _Spy:
    """A copy of a backend's ops that taps every call, also those that one op makes to another."""

    def __init__(self, ops: Ops, block: Subject) -> None:
        self.ops = copy.copy(ops)
        self.taps: list[tuple[Subject, Tap]] = []
        self._block = block
        self._calls: Counter[str] = Counter()
        for op in OP_NAMES:
            setattr(self.ops, op, partial(self._call, op, getattr(self.ops, op)))

    def _call(self, op: str, kernel: Callable[..., Tensor], *positional: Any, **named: Any) -> Tensor:
        arguments = dict(zip(op_argument_names(op), positional, strict=False)) | named
        constants = {name: value for name, value in arguments.items() if isinstance(value, float)}
        self._calls[op] += 1
        subject = replace(self._block, op=op, call=self._calls[op], constants=constants)
        tap = Tap({name: value for name, value in arguments.items() if isinstance(value, Tensor)})
        output = kernel(*positional, **named)
        tap.returned({"out": output})
        self.taps.append((subject, tap))
        return output

"""`op`, `block` and `step` in the user's model: which modules' calls are recorded, and when they are replayed."""

import math
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vktrain.errors import describe
from vktrain.numerics.call import Call
from vktrain.record.directory import RunDirectory
from vktrain.record.schema import Finding, Observation
from vktrain.shadow.external import memory, tf32
from vktrain.shadow.external.capsules import Suspects
from vktrain.shadow.external.collectives import exchange_observations, summarize
from vktrain.shadow.external.compiled_linears import COMPILED, rerun_eagerly, unquantized
from vktrain.shadow.external.hooks import BackwardGraph
from vktrain.shadow.external.interception import intercept
from vktrain.shadow.external.isolation import isolated
from vktrain.shadow.external.loop import Loop, LoopCheck
from vktrain.shadow.external.loss import LOSS, LossTracer, loss_doubt, trace_patches
from vktrain.shadow.external.model_recorder import ModelRecorder, Recording
from vktrain.shadow.external.module_call import ModuleCall, attribute_outputs
from vktrain.shadow.external.module_check import ModuleCheck
from vktrain.shadow.external.module_recorder import NO_BACKWARD
from vktrain.shadow.external.module_replay import ModuleReplay
from vktrain.shadow.external.modules import ModuleInfo, modules_of, state_of
from vktrain.shadow.external.product_check import ProductCheck
from vktrain.shadow.external.pytree import CannotCheckError, outputs_of
from vktrain.shadow.external.replay_modes import ReplayBounds
from vktrain.shadow.result_logger import Attachment
from vktrain.shadow.schedule import Due


class CallsCheck(LoopCheck):
    """Takes every micro-batch through the whole model, and a few of them through each module.

    Those few change from round to round. A micro-batch of a new layout is always among them, at any step.
    """

    subject = "the model"

    def __init__(self, loop: Loop, affords_replay: Callable[[], bool], directory: RunDirectory | None) -> None:
        super().__init__(loop)
        #: The blocks for which this step had no room.
        self.deferred: list[str] = []
        #: The layouts that this step has met for the first time.
        self.new_layouts: set[Hashable] = set()
        self._directory = directory
        self._allowed = min(loop.world.gather(memory.memory_budget(loop.contract.external.memory_share)))
        self._affords_replay, self._check = affords_replay, ModuleCheck(loop.contract, ReplayBounds(set()))
        references = [] if loop.reference is None else modules_of(loop.reference)
        self._references: dict[str | None, nn.Module] = {info.path: info.module for info in references}
        self._suspects = Suspects(loop.contract)
        self._loss: LossTracer | None = None
        self._exchanges: list[Any] = []
        self._is_in_backward = False
        self._layouts: set[Hashable] = set()
        self._due: Due | None = None
        self._recorder: ModelRecorder | None = None
        self._hooks, self._is_hooked = ExitStack(), False
        #: The backward passes of this step so far and of the last, and the model's calls since the last pass.
        self._passes, self._usual_passes, self._model_calls = 0, 1, 0
        self._is_new = self._had_nan = False
        #: The blocks that this step has recorded.
        self.admitted: set[str] = set()
        #: For each block that the micro-batch of a new layout has reached, its class if it is recorded.
        self._for_new_layout: dict[str, type | None] = {}
        self._with_gradient: set[int] = set()
        self._observations: list[Observation] = []
        self._judged: set[str] = set()
        self._unjudged: dict[str, tuple[str, tuple[str, ...]]] = {}

    def begin(self, due: Due) -> None:
        self._due, self._recorder = due, self._new_recorder(due.number, due.is_spot)

    def watch(self, hooks: ExitStack) -> None:
        self._hooks, self._is_hooked = hooks, self._recorder is not None
        if self._recorder:
            self._recorder.watch(hooks)
            trace_patches(hooks)
            hooks.callback(self._pause_tracing)
            hooks.enter_context(intercept(Tensor, "backward", self._around_tensor_backward))
        if self._loss:
            self._loss.resume()

    def before_model(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._pause_tracing()
        if torch.is_grad_enabled() and self.loop.modules and not self._is_in_backward:
            self._model_calls += 1
            if self._model_calls == 1:
                self._stop_tracing()
            self._is_new = self._is_new_layout(arguments, keywords) or (self._is_new and self._model_calls > 1)
            self._for_new_layout = {}
            if self._is_new and not self._due:
                self._record_unplanned()
            if self._recorder:
                self._make_room(self._recorder)
                if self._model_calls <= self.loop.contract.sampling.alike_calls:
                    self._recorder.begin_pass()
        if self._recorder and self.loop.modules:
            self._recorder.before(self.loop.modules[0], arguments, keywords)

    def after_model(self, output: object) -> None:
        if self._recorder and self.loop.modules:
            self._recorder.after(self.loop.modules[0], output)
            is_due = self._is_new or (self._due and self._due.wiring)
            if is_due and torch.is_grad_enabled() and not self._is_in_backward:
                self._loss = self._loss or LossTracer(self._recorder, self.loop.contract)
                self._loss.follow(outputs_of(output) | attribute_outputs(self.loop.modules[0].module))
            if self._loss:
                self._loss.resume()

    def on_graph(self, graph: BackwardGraph) -> None:
        """A backward pass is about to run through this graph."""
        is_wanted = self._recorder and (self._recorder.recordings or self._loss)
        # A pass for only some weights skips gradients that a replay would compute.
        if self._recorder and is_wanted and not graph.leaves_out(self.loop.weights.values()):
            found = graph.senders()
            if self._loss and not self._is_in_backward:
                self._loss.record_loss(found)
            for recording in self._recorder.recordings:
                recording.recorder.on_backward(found)

    def before_backward(self, hooks: ExitStack) -> None:
        self._is_in_backward = True
        hooks.callback(setattr, self, "_is_in_backward", False)
        if self._recorder:
            self._recorder.is_in_backward = True
            hooks.callback(setattr, self._recorder, "is_in_backward", False)
        if self._loss:
            hooks.enter_context(self._loss.during_backward())
        if collectives := self._recorder and self._recorder.collectives:
            collectives.is_in_backward = True
            hooks.callback(setattr, collectives, "is_in_backward", False)
            hooks.enter_context(collectives)

    def before_update(self, optimizer: Optimizer) -> None:
        self._pause_tracing()

    def after_update(self, optimizer: Optimizer) -> None:
        if self._loss and len(self.loop.optimizers) > 1:
            self._loss.resume()

    def after_backward(self) -> None:
        if recorder := self._recorder:
            loop = self.loop
            self._with_gradient |= {id(weight) for weight in loop.weights.values() if weight.grad is not None}
            self._with_gradient |= {id(s.gathered) for s in loop.shards.values() if s.master.grad is not None}
            for recording in recorder.recordings:
                recording.recorder.is_listening = False
            recorder.begin_pass()
            if not self._model_calls:
                self._make_room(recorder)
        self._passes, self._model_calls, self._is_new = self._passes + 1, 0, False

    def has_nan(self) -> bool:
        """Whether a recorded call returned NaN."""
        calls = [recording.recorder.call for recording in self._recorder.recordings] if self._recorder else []
        return self._had_nan or any(output.isnan().any() for call in calls for output in call.outputs.values())

    def observe(self, updated: bool) -> list[Observation]:
        coverage = self.loop.coverage
        self._stop_tracing()
        if recorder := self._recorder:
            self._judge(recorder, lambda recording: True)
            coverage.checked |= self._judged
            self._observations += self.enter_products(recorder.products)
            for name, (why, within) in self._unjudged.items():
                if why != NO_BACKWARD or name not in self._judged:
                    coverage.miss(name, why, within)
            if self._due and not self._due.is_spot:
                self._explain_unrecorded(recorder)
        if kinds := {kind for used in self.loop.world.gather(sorted(self._check.used_tf32)) for kind in used}:
            self.loop.note("tf32", tf32.note(sorted(kinds)))
        for seen in exchange_observations(self._exchanges, self.loop.world):
            if isinstance(seen, str):
                coverage.miss(
                    f"the result of {seen}", "only sums and gathers are compared with what was sent", idle=True
                )
            else:
                self._observations.append(seen)
        # A borderline result may be the layout's doing, so it stays new until that is settled.
        if not 1 < max(map(self.loop.contract.score, self._observations), default=0) < self.loop.contract.alarm:
            self._layouts |= self.new_layouts
        return self._observations

    def enter_products(self, products: ProductCheck) -> list[Observation]:
        """Takes over the coverage and the suspects of these quantized products, and returns their observations."""
        self.loop.coverage.checked |= products.judged
        for part, why in products.unjudged.items():
            self.loop.coverage.miss(part, why)
        for suspect in products.suspects.values():
            self._suspects.add_product(suspect)
        return products.observations

    def attachment(self, seen: Observation, finding: Finding) -> Attachment:
        return self._suspects.attachment(seen, finding, self._directory, self.loop.world.size)

    def forget(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._due = self._recorder = None
        self._usual_passes, self._passes, self._model_calls = max(self._passes, 1), 0, 0
        self._is_new, self._had_nan, self.new_layouts = False, False, set()
        self.deferred, self.admitted, self._with_gradient = [], set(), set()
        self._observations, self._judged, self._unjudged = [], set(), {}
        self._suspects = Suspects(self.loop.contract)
        self._check.anchor.begin_round()
        self._stop_tracing()
        self._exchanges, self._is_in_backward = [], False

    def _around_tensor_backward(self, backward: Callable[..., None], _: Tensor, *given: Any, **named: Any) -> None:
        if self._loss:
            self._loss.before_tensor_backward(*given, **named)
        backward(*given, **named)

    def _pause_tracing(self) -> None:
        if self._loss:
            self._loss.pause()

    def _stop_tracing(self) -> None:
        self._pause_tracing()
        self._loss = None

    def _is_new_layout(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Whether kernels may take other paths for this micro-batch than for any that was replayed."""
        given = outputs_of({"arguments": arguments} | keywords)
        trainable = sum(weight.requires_grad for weight in self.loop.weights.values())
        layout = self.loop.modules[0].module.training, trainable, *map(_layout, given, given.values())
        is_affordable = len(self._layouts) < self.loop.contract.external.free_layouts or self._affords_replay()
        if layout in self._layouts | self.new_layouts or not (is_affordable or (self._due and self._due.wiring)):
            return False
        self.new_layouts.add(layout)
        return True

    def _record_unplanned(self) -> None:
        with self.loop.clock.charge("replay"):
            if not self._recorder:
                self.loop.refresh()
                self._recorder = self._new_recorder(0, False)
            if not self._is_hooked:
                self.watch(self._hooks)

    def _new_recorder(self, turn: int, is_spot: bool) -> ModelRecorder:
        return ModelRecorder(
            self.loop, self._admits, turn, ProductCheck(self.loop.contract, not is_spot), self._allowed
        )

    def _admits(self, info: ModuleInfo, size: Callable[[], int]) -> bool:
        """Whether to record this call. A block that has no room in this step waits for the next."""
        assert self._recorder
        block = info.name if info.name in self.loop.blocks else self.loop.block_of(info.path)
        if block in self.deferred or not (self._is_due(info, block) or self._shows_new_layout(info, block, size)):
            return False
        if (needed := size()) > self._allowed:
            raise memory.too_large(self._allowed)
        if block != "model" and block not in self.admitted:
            if self.admitted and self._recorder.copies.bytes + needed > self._allowed:
                self.deferred.append(block)
                return False
            self.admitted.add(block)
        return True

    def _shows_new_layout(self, info: ModuleInfo, block: str, size: Callable[[], int]) -> bool:
        """Whether to record this call for its new layout. In a large model, one block of each class is enough."""
        assert self._recorder
        if not self._is_new:
            return False
        if block != "model" and block in self._for_new_layout:
            return self._for_new_layout[block] is not None
        is_cheap = self._recorder.copies.bytes + size() < self.loop.contract.schedule.least_recording_bytes
        if block == "model":
            return is_cheap
        is_wanted = is_cheap or type(info.module) not in self._for_new_layout.values()
        self._for_new_layout[block] = type(info.module) if is_wanted else None
        return is_wanted

    def _is_due(self, info: ModuleInfo, block: str) -> bool:
        if not (due := self._due):
            return False
        if not info.path and due.wiring:
            return True
        count = 1 if due.is_spot else self.loop.contract.sampling.alike_calls
        # The blocks take turns at spot checks, so the micro-batch changes once they all had one.
        turn = due.number // len(self.loop.blocks) if due.is_spot else due.number
        passes = max(self._usual_passes, count)
        return block in due.parts and self._passes < passes and (self._passes - turn * count) % passes < count

    def _make_room(self, recorder: ModelRecorder) -> None:
        """Judges the micro-batches that are complete, if their copies have grown large."""
        if recorder.copies.bytes > min(self._allowed / 2, self.loop.contract.schedule.least_recording_bytes):
            self._had_nan = self.has_nan()
            if self._passes:
                with self.loop.clock.pause_for(self._due.activity if self._due else "replay"):
                    self._judge(recorder, lambda recording: not recording.recorder.awaits_backward)

    def _judge(self, recorder: ModelRecorder, is_ready: Callable[[Recording], bool]) -> None:
        ready = [recording for recording in reversed(recorder.recordings) if is_ready(recording)]
        recorder.recordings = [recording for recording in recorder.recordings if not is_ready(recording)]
        recorder.copies, self._unjudged = memory.HostCopies(), self._unjudged | recorder.unrecorded
        self._check.bounds = ReplayBounds(set(map(id, state_of(self.loop.model).values())), self._allowed)
        with isolated() as self._suspects.patched, torch.autocast(recorder.device_type, enabled=False):
            # Inner calls come first, so their copies are gone when the outer ones need the memory.
            while ready:
                self._judge_call(ready.pop(), recorder.products)
            if recorder.collectives and not recorder.recordings:
                self._exchanges += map(summarize, recorder.collectives.exchanges)
                recorder.collectives.exchanges = []

    def _judge_call(self, recording: Recording, products: ProductCheck) -> None:
        name, site, call, why = (
            recording.name,
            recording.site,
            recording.recorder.close(),
            recording.recorder.forward_only,
        )
        try:
            if self._references and site.path not in (None, *self._references):
                raise CannotCheckError("the reference has no module of this name")
            linears, reference = recording.linears, self._references.get(site.path)
            if linears and linears.gap == COMPILED and any(i.is_compiled and i.name == name for i in self.loop.modules):
                raise CannotCheckError(self._judge_compiled(site, call, products))
            adapt = partial(linears.substitute, is_own_code=reference is None) if linears else None
            replay = ModuleReplay(site, linears.taken_out(call) if linears else call, reference, adapt)
            judgment = self._check.judge(replay)
            if any(map(self.loop.contract.exceeded_by, judgment.observations)):
                known = recording.doubt or (linears.doubt if linears else None)
                if doubt := known or (name == LOSS and loss_doubt(replay, judgment, self.loop.contract)):
                    raise CannotCheckError(doubt)
                self._suspects.add(replay, judgment)
            self._observations += judgment.observations
            if name and site.path is not None:
                self.loop.coverage.vacuous.enter_call(name, call)
        except CannotCheckError as error:
            why = str(error)
        if name and not why:
            self._judged.add(name)
        elif name and why and (why != NO_BACKWARD or name not in self._unjudged):
            self._unjudged[name] = why, recording.within

    def _judge_compiled(self, site: ModuleCall, call: Call, products: ProductCheck) -> str:
        """Checks what can be checked of a compiled call with quantized linears, and returns what that was."""
        try:
            rerun = rerun_eagerly(site, call, products, self._check.bounds.live)
        except Exception as error:
            return f"{COMPILED}, and an eager rerun failed ({describe(error).splitlines()[0]})"
        # A compiler draws its masks in a way of its own.
        if not site.draws.were_drawn:
            with suppress(Exception):
                self._observations += self._check.gross_errors(unquantized(site, call), rerun)
        return f"{COMPILED}, so only the products of an eager rerun were judged"

    def _explain_unrecorded(self, recorder: ModelRecorder) -> None:
        """Enters why the modules that were not called with gradients on could not be checked."""
        modules = [info for info in self.loop.modules if not info.is_container]
        for info in (info for info in modules if info.name not in recorder.trained):
            miss = partial(self.loop.coverage.miss, info.name)
            inner = {other.name for other in modules if info.name in other.ancestors}
            if info.within_compiled:
                miss("it is compiled, and hooks there would change the result", info.ancestors)
            elif info.name in recorder.enclosed:
                miss("it ran only with gradients off", recorder.enclosed[info.name])
            elif stacks := [stack for name, stack in recorder.enclosed.items() if name in inner]:
                why = "modules within it ran, but no call to it was seen: call the module itself, not its forward()"
                miss(why, tuple(name for name in stacks[0] if all(name in stack for stack in stacks)))
            else:
                worked = any(id(weight) in self._with_gradient for weight in info.module.parameters(recurse=False))
                why = "no call to it was seen: it is unused, used only for its weights, or called by compiled code"
                miss(why, info.ancestors if worked else (), idle=not worked)


def _layout(name: str, tensor: Tensor) -> Hashable:
    """What kernels choose their paths by: each size's magnitude and alignment, and whether a mask hides anything."""
    sizes = tuple((size.bit_length(), math.gcd(size, 16)) for size in tensor.shape)
    return name, tensor.dtype, sizes, "mask" in name and type(tensor) is Tensor and bool(tensor.all())

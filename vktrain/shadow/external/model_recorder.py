"""Records, for each module of a model, its first call with gradients on in a pass through the model."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.errors import describe
from vktrain.numerics.call import HOST, Tensors
from vktrain.shadow.external import fsdp, internals, tf32
from vktrain.shadow.external.attention import AttentionCall, watch_attention
from vktrain.shadow.external.collectives import CollectiveRecorder
from vktrain.shadow.external.compiled_linears import COMPILED
from vktrain.shadow.external.draws import Draws
from vktrain.shadow.external.hooks import watch_calls
from vktrain.shadow.external.loop import Loop
from vktrain.shadow.external.memory import HostCopies, too_large
from vktrain.shadow.external.module_call import ModuleCall, attribute_outputs, autocast_dtype, buffer_output
from vktrain.shadow.external.module_recorder import ModuleCallRecorder
from vktrain.shadow.external.modules import ModuleInfo, class_of, modules_of, state_of
from vktrain.shadow.external.product_check import ProductCheck
from vktrain.shadow.external.pytree import CannotCheckError, flatten, outputs_of
from vktrain.shadow.external.quantized_linears import LinearErrors, ProductWatcher, RunningLinear
from vktrain.shadow.external.torchao_internals import linear_class


@dataclass(frozen=True)
class Recording:
    #: The part of the step that it covers, and the modules whose calls enclosed it. No `pass` needs one without a name.
    name: str | None
    within: tuple[str, ...]
    site: ModuleCall
    recorder: ModuleCallRecorder
    #: The weights that are still sharded, by input. Each is gathered when the module that holds it is called.
    awaited: dict[str, str] = field(default_factory=dict)
    #: Why a difference from its replay need not be a fault, if so.
    doubt: str | None = None
    #: The errors of its quantized linears, if it has any.
    linears: LinearErrors | None = None


class ModelRecorder:
    """Records the modules of one step. `admits` says whether a module's call is wanted, given its inputs' bytes.

    `products` judges the quantized linears within those calls, whose errors may take up `allowed` bytes.
    """

    def __init__(
        self,
        loop: Loop,
        admits: Callable[[ModuleInfo, Callable[[], int]], bool],
        turn: int,
        products: ProductCheck,
        allowed: int,
    ) -> None:
        self.products, self.is_in_backward = products, False
        self.recordings: list[Recording] = []
        self.copies = HostCopies()
        #: For each module that was called, the modules whose calls enclosed its first.
        self.enclosed: dict[str, tuple[str, ...]] = {}
        #: The modules that were called with gradients on.
        self.trained: set[str] = set()
        #: For each module whose call could not be recorded: why, and the modules around it.
        self.unrecorded: dict[str, tuple[str, tuple[str, ...]]] = {}
        self._loop, self._admits, self._turn = loop, admits, turn
        self._modules = [info for info in loop.modules if not info.is_container]
        self._stack: list[tuple[ModuleInfo, Recording | None]] = []
        self._within_model, self._masters = ExitStack(), {id(shard.master) for shard in loop.shards.values()}
        self._compiled = [info for info in self._modules if info.is_compiled and not info.within_compiled]
        is_parallel = any(_is_tensor_parallel(name, loop) for name in loop.weights) and not self._compiled
        self.collectives = CollectiveRecorder() if is_parallel else None
        self._autocasts: dict[str, torch.dtype | None] = {}
        self.device_type = next((w.device.type for w in loop.weights.values() if not w.is_cpu), "cpu")
        self._tried: set[str] = set()
        self.timer = partial(loop.clock.charge, loop.clock.activity)
        self._policies = {
            p.path: found
            for p in self._modules
            if (found := internals.fsdp_policy(p.entry) or internals.fsdp_policy(p.module))
        }
        #: For each quantized linear, whether it is compiled.
        self._linears = {info.module: info.is_compiled for info in self._modules if linear_class(info.module)}
        self._allowed, self._activity = allowed, loop.clock.activity
        self._watcher: ProductWatcher | None = None

    def watch(self, hooks: ExitStack) -> None:
        """Hooks the modules within the model. Calls of the model itself are given to `before` and `after`."""
        for info in self._modules:
            if info.path and not info.within_compiled:
                hooks.enter_context(
                    watch_calls(info.entry, self._loop, partial(self.before, info), partial(self.after, info))
                )
            if hasattr(info.module, "ds_id") and next(info.module.parameters(recurse=False), None) is not None:
                # ZeRO-3 gathers in a hook of its own.
                late = watch_calls(info.module, self._masters, lambda *_: self._on_gathered(), lambda _: None, False)
                hooks.enter_context(late)
        hooks.enter_context(fsdp.watch_gathers(self._loop.shards, lambda names: self._on_gathered()))
        if not all(self._linears.values()):
            self._watcher = self._watcher or ProductWatcher(
                self.products, self._running_linear, self._waiting_timer, self._keep_error
            )
            self._watcher.watch(hooks)

    def close(self) -> None:
        for recording in self.recordings:
            recording.recorder.close()
        # It refers back to this recorder, whose copies would otherwise wait for the garbage collector.
        self._watcher = None

    def begin_pass(self) -> None:
        """Lets each module be recorded once more."""
        self._tried = set()

    def before(self, info: ModuleInfo, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        loop = self._loop
        loop.ddp = loop.ddp or internals.running_ddp()
        self.enclosed.setdefault(info.name, tuple(outer.name for outer, _ in self._stack))
        loop.dtypes.add(self._autocasts.setdefault(info.path, autocast_dtype(self.device_type)))
        recording = None
        # A reentrant checkpoint runs its modules with gradients off, and may never run them again.
        if torch.is_grad_enabled() or (self._stack and self._stack[0][0].name in self.trained):
            loop.called.add(info.path)
        if torch.is_grad_enabled() and info.name not in self._tried:
            self._tried.add(info.name)
            self.trained.add(info.name)
            has_default_device = torch.get_default_device().type != "cpu"
            with self._guarded(info.name):
                if self._admits(info, partial(_bytes_of, info.entry, (arguments, keywords))):
                    recording = self._record(info, arguments, keywords, has_default_device)
        if not self._stack and not self._compiled:
            self._within_model.enter_context(watch_attention(self._on_attention))
            if self.collectives and not self.collectives.is_in_backward:
                self._within_model.enter_context(self.collectives)
        self._stack.append((info, recording))

    def after(self, info: ModuleInfo, output: object) -> None:
        if not self._stack or self._stack[-1][0] is not info:
            return
        _, recording = self._stack.pop()
        if not self._stack:
            self._within_model.close()
        if recording:
            with self._guarded(info.name):
                self._returned(recording, info.module, output)

    def _returned(self, recording: Recording, module: nn.Module, output: object) -> None:
        outputs = outputs_of(output) | attribute_outputs(module, recording.recorder.first_node)
        inputs = recording.recorder.call.inputs
        _require_memory(outputs)
        recording.site.draws.close()
        for name, buffer in module.named_buffers(recurse=False):
            before = inputs.get(recording.site.state.get(name, ""))
            if before is None or not torch.equal(self.copies.keep(name, buffer), before):
                outputs[buffer_output(name)] = buffer.detach()
        recording.recorder.returned(outputs)
        self._loop.dtypes.update(tensor.dtype for tensor in outputs.values())
        self.recordings.append(recording)

    def _on_attention(
        self, attend: Callable[..., Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Tensor:
        """Records the function within the module that calls it, if that is being recorded."""
        (caller, outer), module, recording = self._stack[-1], AttentionCall(), None
        info = ModuleInfo(caller.path, caller.name, module, module, (), False)
        # A module's check covers the function, so nothing is lost if this fails.
        if outer and torch.is_grad_enabled():
            with suppress(CannotCheckError), self.timer(), internals.without_modes():
                recording = self._record(info, arguments, keywords, outer.site.has_default_device)
        output = attend(*arguments, **keywords)
        if recording:
            with suppress(CannotCheckError), self.timer(), internals.without_modes():
                site = replace(recording.site, op="attention", path=None)
                self._returned(replace(recording, name=None, site=site), module, output)
        return output

    def _running_linear(self) -> RunningLinear | None:
        if not self._stack or self._linears.get((info := self._stack[-1][0]).module, True):
            return None
        users = [one.linears for _, one in self._stack if one and one.linears and not one.linears.gap]
        users = [user for user in users if info.module in user.weights]
        return (
            RunningLinear(info.name, info.module, users, self.is_in_backward) if users or self.is_in_backward else None
        )

    @contextmanager
    def _waiting_timer(self) -> Iterator[None]:
        with self._loop.clock.charge("training"), self._loop.clock.pause_for(self._activity):
            yield

    def _keep_error(self, error: Tensor) -> Tensor:
        if self.copies.bytes + error.nbytes > 2 * self._allowed:
            raise too_large(self._allowed)
        self.copies.bytes += error.nbytes
        return error.cpu()

    def _on_gathered(self) -> None:
        """Gives the calls that are under way the weights that they are about to compute with."""
        for info, recording in self._stack:
            if recording and recording.awaited:
                with self._guarded(info.name):
                    state = state_of(info.module)
                    for key, name in list(recording.awaited.items()):
                        if not self._is_sharded(state[name]):
                            del recording.awaited[key]
                            recording.recorder.add_input(key, state[name])
                    self._sample(recording)

    def _is_sharded(self, weight: Tensor) -> bool:
        """Whether FSDP2 or ZeRO-3 has yet to gather it."""
        status = getattr(weight, "ds_status", None)
        return id(weight) in self._masters or (status is not None and status.name != "AVAILABLE")

    def _record(
        self, info: ModuleInfo, arguments: tuple[Any, ...], keywords: dict[str, Any], has_default_device: bool
    ) -> Recording:
        inputs: Tensors = {}
        state = {name: held.name for name, held in flatten(state_of(info.module), inputs).items()}
        module = flatten(info.module, inputs)
        given = flatten(_named(info.module, arguments), inputs), flatten(keywords, inputs)
        device = next((tensor.device for tensor in inputs.values() if not tensor.is_cpu), HOST)
        awaited = {key: name for name, key in reversed(state.items()) if self._is_sharded(inputs[key])}
        recorder = ModuleCallRecorder(self.timer, self.keep)
        for name, tensor in inputs.items():
            if name in awaited:
                # A weight that is never gathered plays no part. Should a replay use it, the NaN prevents a verdict.
                recorder.add_kept(name, torch.tensor(torch.nan).expand(getattr(tensor, "ds_shape", tensor.shape)), None)
                continue
            values = internals.local(tensor)
            if type(values) is not Tensor or values.layout != torch.strided or values.is_meta:
                raise CannotCheckError(f"{name} is not a plain dense tensor")
            _require_memory({name: values})
            recorder.add_input(name, tensor)
        site = ModuleCall(
            *(info.check, class_of(info.module), "model" if info.check == "step" else info.name, module, given, state),
            *(device, autocast_dtype(device.type), Draws(device), info.path, tf32.allowed(device, info.module)),
            has_default_device=has_default_device,
            is_compiled=any(info.name in (other.name, *other.ancestors) for other in self._compiled),
            autocasts=self._autocasts,
            policies=self._policies,
            input_layouts=recorder.input_layouts,
            gradient_layouts=recorder.gradient_layouts,
            exchanges=self.collectives.exchanges if self.collectives else (),
        )
        recording = Recording(info.name, self.enclosed[info.name], site, recorder, awaited)
        self._sample(recording)
        if linears := [module for module in info.module.modules() if module in self._linears]:
            names = {id(tensor): name for name, tensor in inputs.items()}
            own = {module: dict(module.named_parameters(recurse=False)).get("weight") for module in linears}
            errors = LinearErrors({module: names.get(id(weight)) for module, weight in own.items()}, recorder)
            errors.gap = COMPILED if any(map(self._linears.get, linears)) else errors.gap
            recording = replace(recording, linears=errors)
        return recording

    def keep(self, name: str, tensor: Tensor) -> Tensor:
        return self.copies.keep(name, tensor)

    def _sample(self, recording: Recording) -> None:
        """Keeps only some columns of a large weight's gradient, and fewer of a child's, which has its own check."""
        call, contract = recording.recorder.call, self._loop.contract
        for name in set(recording.site.state.values()) - set(call.sampled) - set(recording.awaited):
            shape, bias = call.inputs[name].shape, call.inputs.get(f"{name.rpartition('.')[0]}.bias".lstrip("."))
            # Most rows of an embedding get no gradient. A bias is judged with its weight, so its dimension is kept.
            dim = 0 if bias is not None and bias.shape != shape[:1] else 1
            most = contract.sampling.replay_elements if "." in name else contract.external.gradient_elements
            if len(shape) > 1 and (stride := min(math.ceil(shape.numel() / most), shape[dim])) > 1:
                part = slice((shape[dim] - 1 - self._turn) % stride, None, stride)
                call.sampled[name] = (*[slice(None)] * dim, part)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Turns errors into coverage gaps."""
        try:
            with self.timer(), internals.without_modes():
                yield
        except Exception as error:
            why = str(error) if isinstance(error, CannotCheckError) else f"it cannot be recorded ({describe(error)})"
            self.unrecorded[name] = why, self.enclosed[name]


def _is_tensor_parallel(name: str, loop: Loop) -> bool:
    """Whether the model computes with this weight as a DTensor. FSDP2 alone gathers it into a plain tensor."""
    layout, shard = internals.layout_of(loop.weights[name]), loop.shards.get(name)
    return layout is not None and (shard is None or layout.mesh.size() > shard.ranks)


def _bytes_of(module: nn.Module, arguments: object) -> int:
    """Roughly what recording a call takes: its weights, its arguments and their gradients, and errors of linears."""
    given = outputs_of(arguments).values()
    tokens = max((t.shape[: t.ndim - t.is_floating_point()].numel() for t in given), default=0)
    features = sum(linear.in_features + linear.out_features for linear in _eager_linears(module))
    held = (*state_of(module).values(), *given, *given)
    return sum(getattr(t, "ds_numel", t.numel()) * t.itemsize for t in held) + 2 * tokens * features


def _eager_linears(module: nn.Module) -> Iterator[Any]:
    """The quantized linears within a module whose errors are recorded."""
    return (info.module for info in modules_of(module) if linear_class(info.module) and not info.is_compiled)


def _require_memory(tensors: Tensors) -> None:
    """Refuses a view of a weight that FSDP2 has freed, since reading it would crash the process."""
    for name, tensor in tensors.items():
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if plain and tensor.numel() and not tensor.untyped_storage().size():
            raise CannotCheckError(f"the memory of {name} has been freed")


def _named(module: nn.Module, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Positional arguments under the names that findings give them."""
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"argument {i}": argument for i, argument in enumerate(arguments)}

"""What a finding in the user's model gets beyond its figures: where the error lies, and a capsule of the call.

vktrain runs no code from a capsule. So there is one only for a module of `torch.nn` itself, for an attention call,
and for an op within a quantized linear of torchao's.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from vktrain.backend.formats import DTYPES
from vktrain.errors import VktrainError, listing
from vktrain.numerics import messages
from vktrain.numerics.call import HOST, Call, Results, Tensors, replay
from vktrain.numerics.capsule import (
    ATTENTION,
    Capsule,
    Origin,
    TorchReplayResult,
    TorchSite,
    free_capsule_path,
    save_capsule,
)
from vktrain.numerics.contract import Contract
from vktrain.numerics.locate import describe_call, describe_results
from vktrain.numerics.ops import QUANTIZED_OPS
from vktrain.record.directory import RunDirectory
from vktrain.record.schema import Finding, Observation
from vktrain.shadow.external.attention import AttentionCall
from vktrain.shadow.external.comparable import comparable
from vktrain.shadow.external.draws import Draws
from vktrain.shadow.external.internals import FORWARD_HOOKS, REGISTRIES
from vktrain.shadow.external.module_call import ModuleCall, buffer_output
from vktrain.shadow.external.module_check import ModuleJudgment
from vktrain.shadow.external.module_replay import ModuleReplay
from vktrain.shadow.external.product_check import Suspect
from vktrain.shadow.external.pytree import Placeholder
from vktrain.shadow.external.torchao_internals import TorchaoCall
from vktrain.shadow.result_logger import Attachment

_OTHER_MASKS = (
    " Its forward pass is right, so the backward pass may have used other dropout masks, as a recomputation does "
    "without preserve_rng_state=True."
)
_FUNCTIONS = {ATTENTION: AttentionCall} | dict.fromkeys(QUANTIZED_OPS, TorchaoCall)
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}


class Suspects:
    """The calls that exceeded a limit in one step. Only the worst of each kind keeps its tensors."""

    def __init__(self, contract: Contract) -> None:
        #: The functions of torch that the user has replaced, and the replays have not.
        self.patched: list[str] = []
        self._contract = contract
        self._details: dict[str, str] = {}
        self._worst: dict[str, tuple[float, TorchReplayResult]] = {}
        self._saved: dict[int, str] = {}
        self._device = HOST

    def add(self, replay: ModuleReplay, judgment: ModuleJudgment) -> None:
        if not (judgment.reference and judgment.control and replay.site.check != "step"):
            return
        call, sides = replay.call, (judgment.reference.results, judgment.control.results)
        joined = comparable(call.results().to(judgment.reference.mode.device), *sides)
        shown = {
            name: t for name, t in call.inputs.items() if name not in replay.site.state.values() or "." not in name
        }
        site, self._device = _site_of(replay), replay.site.device
        exceeded = list(filter(self._contract.exceeded_by, judgment.observations))
        has_other_masks = replay.site.draws.were_drawn and all(seen.direction == "backward" for seen in exceeded)
        for seen in exceeded:
            self._details[messages.series(seen)] = (
                describe_results(shown, seen, *joined) + _OTHER_MASKS * has_other_masks
            )
            if site and (score := self._contract.score(seen)) > self._worst.get(messages.kind(seen), (0.0,))[0]:
                kept = (
                    replace(side, outputs={name: side.outputs[name] for name in call.outputs}).to(HOST)
                    for side in sides
                )
                reference, control = kept
                how = judgment.control.mode.low_dtype, judgment.control.mode.has_non_smooth_ops
                self._worst[messages.kind(seen)] = score, TorchReplayResult(site, call, reference, control, *how)

    def add_product(self, suspect: Suspect) -> None:
        replayed, self._device = suspect.replayed, suspect.device
        keywords = {name: _to_json(Placeholder(name)) for name in replayed.call.inputs}
        site = TorchSite(suspect.op.op, replayed.site.where, asdict(suspect.op), {}, {}, (), keywords, None, (), {})
        kept = TorchReplayResult(site, replayed.call, replayed.reference, replayed.control)
        for seen in suspect.exceeded:
            self._details[messages.series(seen)] = describe_call(replayed, seen)
            if (score := self._contract.score(seen)) > self._worst.get(messages.kind(seen), (0.0,))[0]:
                self._worst[messages.kind(seen)] = score, kept

    def attachment(self, seen: Observation, finding: Finding, directory: RunDirectory | None, ranks: int) -> Attachment:
        detail = self._details.get(messages.series(replace(seen, rank=0)), "")
        if detail and self.patched and seen.op not in QUANTIZED_OPS:
            detail += f" The replay used torch's own {listing(self.patched)}, which this process has replaced."
        _, replayed = self._worst.get(messages.kind(seen), (0, None))
        if not (directory and replayed and replayed.site.where == seen.where):
            return Attachment(detail=detail)
        if id(replayed.call) not in self._saved:
            about = {"torch": str(torch.__version__), "device": self._device.type}
            backend = "cpu" if self._device == HOST else "auto"
            path = free_capsule_path(directory.capsules, finding, ranks)
            save_capsule(
                path, Capsule(Origin(finding.step, finding.rank, finding.message, backend, None, about), replayed)
            )
            self._saved[id(replayed.call)] = path.relative_to(directory.path).as_posix()
        return Attachment(self._saved[id(replayed.call)], detail=detail)


def module_call(site: TorchSite, device: torch.device) -> ModuleCall:
    """A capsule's call, in the form that the reference and the control replay."""
    module, positional, keywords = _rebuilt(site, Placeholder)
    held = site.parameters | site.buffers
    state = {name: str(value.get("tensor")) for name, value in held.items() if isinstance(value, dict)}
    arguments = {str(at): value for at, value in enumerate(positional)}, keywords
    precision = device, DTYPES[site.autocast] if site.autocast else None, Draws(device)
    return ModuleCall("op", site.module, site.where, module, arguments, state, *precision, tf32=frozenset(site.tf32))


def run_in_torch(
    site: TorchSite, call: Call, device: torch.device, wanted: Sequence[str], kernel: Callable[..., Any] | None = None
) -> Results:
    """The wanted outputs and the gradients of a capsule's call, by torch's own kernels or else by `kernel`.

    That takes the module and then its arguments, or for attention only those.
    """

    def function(inputs: Tensors) -> Tensors:
        tensors = {name: _Alias.apply(tensor) for name, tensor in inputs.items()}
        module, positional, keywords = _rebuilt(site, tensors.__getitem__)
        first = [module] if kernel and site.module != ATTENTION else []
        with torch.autocast(device.type, DTYPES.get(site.autocast or ""), enabled=bool(site.autocast)):
            outputs = _by_path((kernel or module)(*first, *positional, **keywords), "out")
        return outputs | {buffer_output(name): buffer for name, buffer in module.named_buffers(recurse=False)}

    got = replay(function, call, device)
    return Results({name: got.outputs[name] for name in wanted}, got.gradients)


class _Alias(torch.autograd.Function):
    """A leaf as a tensor that a module may change in place. A clone would lose its offset and its gaps."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _by_path(value: object, path: str) -> Tensors:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return {name: t for at, item in enumerate(value) for name, t in _by_path(item, f"{path}.{at}").items()}
    return {path: value} if isinstance(value, Tensor) else {}


def _rebuilt(site: TorchSite, tensor: Callable[[str], Any]) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """The module, built again from the stored attributes, and its arguments. `tensor` gives each input by its name."""
    kind = _FUNCTIONS.get(site.module) or getattr(nn, site.module, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise VktrainError(f"the capsule is of torch.nn.{site.module}, which torch {torch.__version__} does not have.")

    def from_json(value: Any) -> Any:
        if isinstance(value, dict):
            return tensor(str(value.get("tensor")))
        return tuple(map(from_json, value)) if isinstance(value, list | tuple) else value

    attributes, parameters, buffers, keywords = (
        {name: from_json(value) for name, value in group.items()}
        for group in (site.attributes, site.parameters, site.buffers, site.keywords)
    )
    module: nn.Module = object.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update({name: value for name, value in attributes.items() if name not in _OF_EVERY_MODULE})
    vars(module).update(zip(REGISTRIES, (parameters, buffers), strict=False))
    return module, from_json(site.arguments), keywords


def _site_of(replay: ModuleReplay) -> TorchSite | None:
    site, module = replay.site, replay.module
    name = ATTENTION if type(module) is AttentionCall else type(module).__name__
    is_torchs = name == ATTENTION or (getattr(nn, name, None) is type(module) and not list(module.children()))
    has_extras = any(vars(module)[hooks] for hooks in FORWARD_HOOKS) or site.input_layouts or site.path in site.policies
    if is_torchs and not has_extras and not site.draws.were_drawn:
        with suppress(TypeError):
            attributes = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
            groups = attributes, *(vars(module)[registry] for registry in REGISTRIES[:2]), site.arguments[1]
            attributes, parameters, buffers, keywords = (
                {key: _to_json(v) for key, v in group.items()} for group in groups
            )
            autocast: Any = next((precision for precision, dtype in DTYPES.items() if dtype == site.autocast), None)
            positional = tuple(map(_to_json, site.arguments[0].values()))
            rest = parameters, buffers, positional, keywords, autocast, tuple(sorted(site.tf32))
            sampled = {key: tuple((s.start or 0, s.step or 1) for s in at) for key, at in replay.call.sampled.items()}
            return TorchSite(name, site.where, attributes, *rest, sampled)
    return None


def _to_json(value: object) -> Any:
    if isinstance(value, Placeholder):
        return {"tensor": value.name}
    if isinstance(value, tuple | list):
        return [_to_json(item) for item in value]
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError(f"JSON has no {type(value).__name__}")

"""Makes a recorded module call again: with its own code or with the reference's, in a mode that sets the precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from vktrain.numerics.call import Call, Function, Results, Tensors, replay
from vktrain.shadow.external import internals
from vktrain.shadow.external.collectives import FromLocal, ToLocal
from vktrain.shadow.external.fsdp import follow_policy
from vktrain.shadow.external.hooks import edge_of, nodes_behind
from vktrain.shadow.external.module_call import ModuleCall, attribute_outputs, buffer_output
from vktrain.shadow.external.pytree import CannotCheckError, Placeholder, flatten, outputs_of, unflatten
from vktrain.shadow.external.replay_modes import ReplayMode

# Autograd functions that run no kernel of their own.
_PLAIN_FUNCTIONS = ("torch.", "vktrain.")


class ModuleReplay:
    """A call that can be replayed. With `reference`, that module's code runs, on the live weights.

    `adapt` may change each copy of the module before it runs, and is also given the call's inputs.
    """

    def __init__(
        self,
        site: ModuleCall,
        call: Call,
        reference: nn.Module | None = None,
        adapt: Callable[[nn.Module, Tensors], None] | None = None,
    ) -> None:
        self.site, self.call, self.module, self._adapt = site, call, site.module, adapt
        #: Whether its code has an `autograd.Function`, which may run a kernel that the dispatcher never sees.
        self.has_own_kernels = False
        self._follows_autocasts = reference is not None
        if reference is not None:
            self._bind(reference)

    def run(self, mode: ReplayMode) -> Results:
        with mode.running():
            return replay(self.function(mode.device), self.call, mode.device, mode.high_dtype, mode.device)

    def rerun_forward(self, mode: AbstractContextManager[object]) -> None:
        """Runs the live module's own code forward, on the device's own kernels and in its dtypes."""
        ModuleReplay(self.site, self.call).rerun(mode, Call(self.call.inputs, self.call.differentiable))

    def rerun(self, mode: AbstractContextManager[object], call: Call) -> Results:
        """Makes `call` eagerly, on the device's own kernels and in its dtypes."""
        site = self.site
        with site.draws.as_live(), torch.compiler.set_stance("force_eager"), mode:
            return replay(self.function(site.device), call, site.device, results_on=site.device)

    def function(self, device: torch.device) -> Function:
        site, call, state = self.site, self.call, set(self.site.state.values())

        def function(inputs: Tensors) -> Tensors:
            # Autograd lets no leaf be changed in place, as an argument may be.
            tensors = {name: t.clone() if t.requires_grad and name not in state else t for name, t in inputs.items()}
            tensors |= {name: FromLocal.apply(tensors[name], layout) for name, layout in site.input_layouts.items()}
            copy, (positional, keywords) = unflatten((self.module, site.arguments), tensors)
            for path, child in copy.named_modules(prefix=site.path) if site.path is not None else ():
                if path in site.policies:
                    follow_policy(child, site.policies[path])
            if self._adapt:
                self._adapt(copy, tensors)
            if self._follows_autocasts:
                self._follow_autocasts(copy, device)
            with (
                torch.autocast(device.type, site.autocast, enabled=site.autocast is not None),
                internals.masks_restored(),
            ):
                outputs = outputs_of(copy(*positional.values(), **keywords)) | attribute_outputs(copy)
            site.draws.end_forward()
            if missing := call.output_gradients.keys() - outputs.keys():
                raise CannotCheckError(f"the reference's module returns no {min(missing)}")
            # The recorder reads gradients on the near side of any hooks on the call's inputs and outputs.
            for tensor in (*tensors.values(), *(outputs[name] for name in call.output_gradients)):
                internals.clear_hooks(tensor)
            self.has_own_kernels = self.has_own_kernels or _has_own_kernels(outputs)
            outputs |= {buffer_output(name): buffer for name, buffer in copy.named_buffers(recurse=False)}
            return {
                name: ToLocal.apply(t, site.gradient_layouts.get(name)) if internals.is_wrapper(type(t)) else t
                for name, t in outputs.items()
            }

        return function

    def _bind(self, reference: nn.Module) -> None:
        """Takes a flattened copy of `reference` with the live weights and mode. Its other tensors join the call."""
        own, replaced = dict(self.call.inputs), set()
        module, live = flatten(reference, own), dict(self.site.module.named_modules())
        for path, child in module.named_modules(remove_duplicate=False):
            for registry in (vars(child)[name] for name in internals.REGISTRIES[:2]):
                for key, placeholder in registry.items():
                    if placeholder is not None and (name := self.site.state.get(f"{path}.{key}".lstrip("."))):
                        replaced.add(placeholder.name)
                        registry[key] = Placeholder(name)
            counterpart = live.get(path, self.site.module)
            child.training = counterpart.training
            if self.site.input_layouts and path in live:
                _follow_parallelism(child, counterpart)
            # transformers hands its other attentions no causal mask, and the eager one would then apply none.
            if _attention_of(child) == "eager" and _attention_of(counterpart) not in ("eager", None):
                vars(child.config)["_attn_implementation_internal"] = "sdpa"
        others = {name: tensor.detach() for name, tensor in own.items() if name not in replaced}
        self.module, self.call = module, replace(self.call, inputs=others | self.call.inputs)

    def _follow_autocasts(self, copy: nn.Module, device: torch.device) -> None:
        """Gives the copy's modules the autocast that the live ones ran under, which the reference may not turn on."""
        paths = {f"{self.site.path}.{path}".strip("."): child for path, child in copy.named_modules() if path}
        autocasts: dict[Any, torch.dtype | None] = {
            paths[path]: dtype for path, dtype in self.site.autocasts.items() if path in paths
        }
        # Accelerate wraps the whole of a model's forward in autocast, and only its children show which.
        if "_original_forward" in vars(self.site.module):
            if not autocasts:
                raise CannotCheckError("the precision that Accelerate gave it cannot be seen from outside")
            autocasts[copy] = next(iter(autocasts.values()))
        for module, dtype in autocasts.items():
            module.forward = torch.autocast(device.type, dtype, enabled=dtype is not None)(module.forward)


def _follow_parallelism(copy: nn.Module, live: nn.Module) -> None:
    """Gives a module of the reference the hooks by which the live one turns its tensors into DTensors and back."""
    for name, value in vars(live).items():
        if name.startswith(internals.FORWARD_HOOKS):
            vars(copy)[name] = vars(copy)[name] | value


def _has_own_kernels(outputs: Tensors) -> bool:
    nodes = nodes_behind(edge_of(output) for output in outputs.values() if output.requires_grad)
    return any(
        isinstance(node, BackwardCFunction) and not type(node).__module__.startswith(_PLAIN_FUNCTIONS) for node in nodes
    )


def _attention_of(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "_attn_implementation", None)

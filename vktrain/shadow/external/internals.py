"""Every use of torch's private API by the shadow of an external loop.

Nothing here fails on import. What a release of torch has moved raises when it is used, which prevents a `pass`.
"""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from vktrain.shadow.external.torchao_internals import unwrapped


def _private(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def require_all() -> None:
    """Raises if this torch lacks anything that a check needs while the loop runs, where it could not fail safely."""
    with without_modes(), torch.enable_grad():
        tensor = torch.zeros(1, requires_grad=True, device="cpu").clone()
        assert issubclass(DispatchMode, _private("torch.utils._python_dispatch", "TorchDispatchMode"))
        node_number(tensor.grad_fn), next_node_number(), version_of(tensor), hooks_on(tensor), is_in_custom_function()
        tensors_in(map_only(Tensor, local, [tensor])), is_mutating(torch.ops.aten.add.Tensor), running_ddp()


# Modes

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    try:
        DispatchMode = _private("torch.utils._python_dispatch", "TorchDispatchMode")
    except (ImportError, AttributeError):
        DispatchMode = object


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _private("torch.utils._python_dispatch", "_disable_current_modes")()


@contextmanager
def without_modes() -> Iterator[None]:
    """Hides ops from the user's modes, and from selective checkpointing, which counts them."""
    with without_dispatch_modes(), function_modes():
        yield


@contextmanager
def function_modes() -> Iterator[list[TorchFunctionMode]]:
    """Takes the function modes off torch's stack, the lowest first, and puts back what the list then holds."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    try:
        yield stack
    finally:
        for mode in stack:
            torch.overrides._push_mode(mode)


def is_mutating(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def written_by(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes in place."""
    slots = op._schema.arguments
    given = {slot.name: value for slot, value in zip(slots, arguments, strict=False)} | keywords
    return tensors_in([given.get(slot.name) for slot in slots if slot.alias_info and slot.alias_info.is_write])


def is_fake(tensor: Tensor) -> bool:
    """Whether it has no values, like those with which DTensor works out shapes."""
    return isinstance(tensor, _private("torch._subclasses", "FakeTensor")) or tensor.is_meta


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in _private("torch.utils._pytree", "tree_leaves")(tree) if isinstance(leaf, Tensor)]


def map_only(kind: Any, function: Callable[[Any], Any], tree: object) -> Any:
    return _private("torch.utils._pytree", "tree_map_only")(kind, function, tree)


def builtins() -> dict[str, object]:
    """The functions that torch's namespace takes from C++, apart from those that make a tensor on a device."""
    factories = {function.__name__ for function in _private("torch.utils._device", "_device_constructors")()}
    skipped = factories | set(torch.functional.__all__)
    names = (name for name in dir(torch._C._VariableFunctions) if not name.startswith("_") and name not in skipped)
    return {name: getattr(torch._C._VariableFunctions, name) for name in names if name in vars(torch)}


def tensor_methods() -> dict[str, object]:
    """The methods of a tensor that are one of those functions too."""
    return {
        name: vars(torch._C.TensorBase)[name]
        for name in builtins().keys() & vars(torch._C.TensorBase).keys()
        if callable(vars(torch._C.TensorBase)[name])
    }


def builtin_of_nn(name: str) -> object:
    return getattr(torch._C._nn, name, None) or getattr(torch._C._VariableFunctions, name, None)


def is_attention(function: object) -> bool:
    """Whether it is torch's own `scaled_dot_product_attention`, whatever that name has been bound to since."""
    return function is torch._C._nn.scaled_dot_product_attention


@contextmanager
def without_onednn() -> Iterator[None]:
    was = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was)


# Autograd


def next_node_number() -> int:
    """The number that the next autograd node will get. Later nodes have higher ones."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def version_of(tensor: Tensor) -> int:
    """How often torch has changed the tensor in place."""
    return tensor._version


def hooks_on(tensor: Tensor) -> Mapping[int, object]:
    """The tensor's registry of hooks. It also shows hooks that come later, and does not keep the tensor alive."""
    tensor.register_hook(lambda gradient: None).remove()
    assert tensor._backward_hooks is not None
    return tensor._backward_hooks


def hook_registry(weight: Tensor, after_accumulation: bool) -> Any:
    return weight._post_accumulate_grad_hooks if after_accumulation else weight._backward_hooks


def clear_hooks(tensor: Tensor) -> None:
    for hooks in filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)):
        hooks.clear()


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, that turns off forward-mode AD too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# Modules

#: The attributes in which a module keeps its parameters, buffers and children, and its hooks.
REGISTRIES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
COMPILED_CALL = "_compiled_call_impl"


@contextmanager
def forward_hooks(module: nn.Module, key: int, before: Any, after: Any, is_first: bool = True) -> Iterator[None]:
    """Registers hooks under a key of the caller's. `before` gets keywords, and `after` runs even after an error."""
    entries: list[tuple[Any, object]] = [
        (module._forward_hooks, after),
        (module._forward_hooks_always_called, True),
        (module._forward_pre_hooks_with_kwargs, True),
        (module._forward_pre_hooks, before),
    ]
    with ExitStack() as undo:
        for registry, value in entries:
            registry[key] = value
            undo.callback(registry.pop, key, None)
        entries[-1][0].move_to_end(key, last=not is_first)
        yield


def uncompiled(module: nn.Module) -> nn.Module:
    """The module within torch.compile's wrapper."""
    inner = vars(module).get("_modules", {}).get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def without_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    return DistributedDataParallel._get_active_ddp_module()


def communication_hooks(ddp: DistributedDataParallel) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


# Optimizers

#: The functions of `torch.nn.utils.clip_grad` that change gradients.
CLIPPING_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "_clip_grads_with_norm_")


def is_optimizer_step(frame: FrameType) -> bool:
    """Whether it is torch's wrapper around a `step`, which runs the hooks."""
    return frame.f_globals is torch.optim.Optimizer.profile_hook_step.__globals__ and frame.f_code.co_name == "wrapper"


@contextmanager
def without_global_optimizer_hooks() -> Iterator[None]:
    with ExitStack() as undo:
        for kind in ("pre", "post"):
            registry = _private("torch.optim.optimizer", f"_global_optimizer_{kind}_hooks")
            undo.callback(registry.update, dict(registry))
            registry.clear()
        yield


# FSDP


def is_of_fsdp1(weight: Tensor) -> bool:
    return hasattr(weight, "_is_flat_param") or hasattr(weight, "_fsdp_flattened")


def fsdp_records(model: nn.Module) -> Iterator[tuple[Tensor, Any, Any]]:
    """Each weight as its module shows it just now, with FSDP2's record of it and of those gathered with it."""
    for state in filter(None, map(_state_of, model.modules())):
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            for record in group.fsdp_params:
                yield getattr(record._module_info.module, record._module_info.param_name), record, group


def fsdp_gathered(record: Any) -> Tensor | None:
    return getattr(record, "_unsharded_param", None)


def fsdp_holds_back_a_sum(group: Any) -> bool:
    return group._partial_reduce_output is not None


def fsdp_policy(module: nn.Module) -> Any:
    """The module's `MixedPrecisionPolicy`, if `fully_shard` was applied to this very module."""
    return getattr(_state_of(module), "_mp_policy", None)


def fsdp_map(function: Callable[[Tensor], Tensor], value: object) -> Any:
    """Applies `function` to those tensors within `value` that FSDP2 would cast."""
    return _private("torch.distributed.utils", "_apply_to_tensors")(function, value)


def attributes_without_fsdp(module: nn.Module) -> dict[str, Any]:
    """The module's attributes without FSDP2's, for a copy that must neither gather nor touch the live state."""
    attributes = dict(vars(module))
    if _state_of(module):
        for name in FORWARD_HOOKS:
            hooks = attributes[name]
            attributes[name] = type(hooks)((key, hook) for key, hook in hooks.items() if not _state_behind(hook))
        return {name: value for name, value in attributes.items() if not name.startswith("__composable_api")}
    return attributes


def _state_of(module: nn.Module) -> Any:
    return next(filter(None, map(_state_behind, module._forward_pre_hooks.values())), None)


def _state_behind(hook: Any) -> Any:
    """The FSDP2 state of which `hook` is a method, if any. The hooks of `fully_shard([a, b])` wrap such methods."""
    while hook is not None and not hasattr(getattr(hook, "__self__", None), "_mp_policy"):
        hook = getattr(hook, "__wrapped__", None)
    return None if hook is None else hook.__self__


# DTensor


def layout_of(tensor: Tensor) -> Any:
    """A DTensor's mesh, placements and whole shape. None for any other tensor."""
    return getattr(tensor, "_spec", None)


def local_part(tensor: Tensor) -> Tensor:
    """The tensor within a DTensor, of whichever class it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's values of a tensor, outside autograd. Any operation on a DTensor might wait for other ranks."""
    tensor = unwrapped(local_part(tensor))
    return (tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor).detach()


def as_dtensor(values: Tensor, layout: Any) -> Tensor:
    """The DTensor of these local values, made without a collective and on whichever device they are."""
    layout = replace(layout, tensor_meta=layout.tensor_meta._replace(dtype=values.dtype))
    return _private("torch.distributed.tensor", "DTensor")(values, layout, requires_grad=False)


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class are DTensors or results of a collective, which hold plain ones."""
    return kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def collective_name(op: Any) -> str | None:
    """What a functional collective does. Waiting for one is "wait"."""
    if op.namespace != "_c10d_functional":
        return None
    name = op.overloadpacket.__name__
    return "wait" if name in ("wait_tensor", "_wrap_tensor_autograd") else name


def wait_for(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def group_name(group: Any) -> str:
    """The name of a process group, however an op was given it."""
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group))


def ranks_of(group: str) -> list[int]:
    resolve = _private("torch.distributed.distributed_c10d", "_resolve_process_group")
    return torch.distributed.get_process_group_ranks(resolve(group))


@contextmanager
def masks_restored() -> Iterator[None]:
    """Undoes what the body leaves in the masks of DTensor's sharded embeddings, which the live model shares.

    A replay that raises between such an embedding and its sum would otherwise make the next real pass raise too.
    """
    modules = (sys.modules.get(f"torch.distributed.tensor._ops.{name}") for name in ("_mask_buffer", "_embedding_ops"))
    kind: Any = next((module.MaskBuffer for module in modules if module and hasattr(module, "MaskBuffer")), None)
    with ExitStack() as undo:
        if kind:
            materialize = kind.materialize_mask

            def noting(buffer: Any, mask: Tensor) -> None:
                undo.callback(vars(buffer).update, dict(vars(buffer)))
                materialize(buffer, mask)

            undo.callback(setattr, kind, "materialize_mask", materialize)
            kind.materialize_mask = noting
        yield

"""Keeps a replay from the loop's modes and autocast, and from kernels that were patched into torch."""

import functools
import gc
import inspect
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vktrain.shadow.external import internals
from vktrain.shadow.external.hooks import hidden_from_hooks

_TORCH = str(Path(torch.__file__).parent)


@contextmanager
def isolated() -> Iterator[list[str]]:
    """A context in which torch's functions, and the `forward` of its modules, are torch's own. Gives those replaced."""
    with ExitStack() as undo, internals.without_modes(), hidden_from_hooks(), torch.autocast("cpu", enabled=False):
        for owner, name, original in (found := patches()):
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, original)
        yield [f"{owner.__name__}.{name}" for owner, name, _ in found]


def patches() -> list[tuple[Any, str, Any]]:
    """The entries of `torchs_own` that hold something else just now."""
    return [
        (owner, name, original)
        for owner, name, original in torchs_own()
        if vars(owner).get(name, original) is not original
    ]


@functools.cache
def torchs_own() -> list[tuple[Any, str, Any]]:
    """Each place where a kernel may be patched in, with what torch put there, as far as that can still be found."""
    classes = [kind for kind in vars(nn).values() if isinstance(kind, type) and "forward" in vars(kind)]
    places: list[tuple[Any, str]] = [(kind, "forward") for kind in classes]
    places += [(F, name) for name, value in vars(F).items() if callable(value) and not name.startswith("_")]
    found = [(owner, name, _original(owner, name)) for owner, name in places]
    methods = internals.tensor_methods().items()
    found += [(Tensor, name, method) for name, method in methods if not _is_torchs(vars(Tensor).get(name))]
    return [place for place in found if place[2]] + [(torch, *item) for item in internals.builtins().items()]


def _is_torchs(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code.co_filename.startswith(_TORCH + "/") if code else isinstance(function, types.BuiltinFunctionType)


def _original(owner: Any, name: str) -> object:
    installed = vars(owner)[name]
    if _is_torchs(installed):
        return installed
    if isinstance(installed, type) or type(installed).__module__ == "typing":
        return None
    # A patch keeps the function that it has replaced, which still refers to its module.
    module, qualified = inspect.getmodule(owner), name if owner is F else f"{owner.__name__}.{name}"
    # The collector finds nothing that is frozen, as a loop may have done with all that it imported.
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    referrers = gc.get_referrers(vars(module))
    if was_frozen:
        gc.freeze()
    for other in referrers:
        if isinstance(other, types.FunctionType) and other.__qualname__ == qualified:
            return other
    return internals.builtin_of_nn(name) if owner is F and f"\ndef {name}(" not in inspect.getsource(F) else None

"""Finds backends through their entry points. One broken plugin does not hide the others."""

from dataclasses import dataclass
from importlib import metadata

from vktrain.backend.base import Backend
from vktrain.errors import VktrainError, describe, suggest

GROUP = "vktrain.backends"


@dataclass(frozen=True)
class Installed:
    name: str
    package: str
    backend: Backend | None
    #: Why the backend cannot be used here; None exactly when it can.
    problem: str | None
    tested_on: str | None


def installed_backends() -> list[Installed]:
    return [_load(entry) for _, entry in sorted(_entries().items())]


def load_backend(name: str) -> Backend:
    """The backend of that name, never another in its place. `auto` takes the best usable one."""
    if name == "auto":
        usable = [found.backend for found in installed_backends() if found.backend]
        if not usable:
            raise VktrainError("no backend is usable. `vktrain backends` says why.")
        # A plugin inherits its parent's priority, and installing it should not displace that parent.
        return max(usable, key=lambda backend: (backend.priority, -len(type(backend).__mro__)))
    entries = _entries()
    if name not in entries:
        raise VktrainError(f"no backend named {name} is installed. {suggest(name, entries)}")
    found = _load(entries[name])
    if found.backend is None:
        raise VktrainError(f"backend={name} is not usable here: {found.problem}")
    return found.backend


def _entries() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=GROUP)}


def _load(entry: metadata.EntryPoint) -> Installed:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
    try:
        backend = entry.load()()
        if not isinstance(backend, Backend):
            raise VktrainError(f"{entry.value} is not a vktrain.backend.Backend.")
        # Users select a backend by its entry point, so that is the name that runs record.
        backend.name = entry.name
        problem = backend.why_unusable()
    except Exception as error:
        return Installed(entry.name, package, None, f"it failed to load: {describe(error)}", None)
    tested_on = vars(type(backend)).get("tested_on")
    return Installed(entry.name, package, None if problem else backend, problem, tested_on)

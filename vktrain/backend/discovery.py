"""Finds backends through their entry points. One broken plugin does not hide the others."""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import cast

from vktrain.backend.base import Backend, ChipSpec
from vktrain.backend.ops import Ops
from vktrain.config.parse import parse_as
from vktrain.config.schema import Precision
from vktrain.errors import VktrainError, describe, suggest

log = logging.getLogger(__name__)

GROUP = "vktrain.backends"


@dataclass(frozen=True)
class InstalledBackend:
    name: str
    package: str
    backend: Backend | None
    #: Why the backend cannot be used here; None exactly when it can.
    problem: str | None
    tested_on: str | None = None


def installed_backends() -> list[InstalledBackend]:
    return [_load(entries, []) for _, entries in sorted(_entries().items())]


def load_backend(request: str) -> Backend:
    """The backend that `NAME` or `NAME:key=value:...` names, never another in its place. `auto` takes the best."""
    name, *settings = request.split(":")
    if name == "auto":
        if settings:
            raise VktrainError(f"backend={request}: auto takes no options. Name the backend.")
        return _best()
    entries = _entries()
    if name not in entries:
        raise VktrainError(f"no backend named {name} is installed. {suggest(name, entries)}")
    found = _load(entries[name], settings)
    if found.backend is None:
        raise VktrainError(f"backend={request} is not usable here: {found.problem}")
    return found.backend


class AbsentBackend(Backend):
    """Stands for a backend whose chip this machine lacks. It can be planned for, and not started."""

    def __init__(self, name: str, real: type[Backend], chip: ChipSpec) -> None:
        self.name, self.chip, self._real = name, chip, real
        self.deterministic_by_default = real.deterministic_by_default
        self.compile_pays_from_flops = real.compile_pays_from_flops

    def ops(self) -> Ops:
        return self._real().ops()

    def quantized_kernel(self, recipe: str) -> str | None:
        if recipe in self.chip.lacks:
            raise VktrainError(f"that chip has no {recipe}.")
        return None

    def why_no_compiler(self) -> str | None:
        return None if self.chip.compiles else super().why_no_compiler()


def backend_of_chip(chip: str) -> AbsentBackend:
    """The backend that lists this chip, whether or not it is usable here."""
    known: dict[str, AbsentBackend] = {}
    for name, entries in _entries().items():
        with suppress(Exception, SystemExit):
            real = entries[0].load()
            known |= {key: AbsentBackend(name, real, spec) for key, spec in vars(real).get("chips", {}).items()}
    if chip.lower() not in known:
        raise VktrainError(f"--chip must be one of {', '.join(sorted(known))}, not {chip!r}.")
    return known[chip.lower()]


def choose_precision(backend: Backend, wanted: str) -> Precision:
    """The precision to train in. `auto` takes the backend's fastest, and one that it lacks is an error."""
    offered = backend.precisions()
    if wanted not in ("auto", *offered):
        raise VktrainError(f"backend={backend.name} has no {wanted}. Choose from: {', '.join(offered)}.")
    return cast(Precision, offered[0] if wanted == "auto" else wanted)


def _best() -> Backend:
    usable = [(found.backend, found.package) for found in installed_backends() if found.backend]
    usable = [(backend, package) for backend, package in usable if backend.priority is not None]
    if not usable:
        raise VktrainError("no backend is usable. `vktrain backends` says why.")
    # A plugin inherits its parent's priority, and installing it should not displace that parent.
    usable.sort(key=lambda found: (found[0].priority, -len(type(found[0]).__mro__)), reverse=True)
    best, package = usable[0]
    own = [backend.name for backend, package in usable if package.partition(" ")[0] == "vktrain"]
    if best.name not in own:
        instead = f" For the built-in one, set backend={own[0]}." if own else ""
        log.info(f"backend=auto took {best.name}, a plugin from {package} with priority {best.priority}.{instead}")
    return best


def _entries() -> dict[str, list[metadata.EntryPoint]]:
    """The entry points by backend name, one for each class that claims the name."""
    claims: dict[str, dict[str, metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=GROUP):
        claims.setdefault(entry.name, {})[entry.value] = entry
    return {name: list(entries.values()) for name, entries in claims.items()}


def _package(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def _load(entries: list[metadata.EntryPoint], settings: list[str]) -> InstalledBackend:
    # A plugin cannot take over a built-in name, and so cannot break it either.
    entry, *others = [entry for entry in entries if entry.dist and entry.dist.name == "vktrain"] or entries
    name, package = entry.name, _package(entry)
    if others:
        return InstalledBackend(
            name, package, None, f"{_package(others[0])} has a backend of this name too. Uninstall one."
        )
    tested_on = None
    try:
        backend = entry.load()()
        if not isinstance(backend, Backend):
            raise VktrainError(f"{entry.value} is not a vktrain.backend.Backend.")
        tested_on = vars(type(backend)).get("tested_on")
        # Users select a backend by its entry point, so that is the name that runs record.
        _configure(backend, name, settings)
        problem = backend.why_unusable()
    except VktrainError as error:
        problem = str(error)
    # Some vendor runtimes exit when they find no driver.
    except (Exception, SystemExit) as error:
        problem = f"it failed to load: {describe(error)}"
    return InstalledBackend(name, package, None if problem else backend, problem or None, tested_on)


def _configure(backend: Backend, name: str, settings: list[str]) -> None:
    """Sets the options that the `key=value` settings give, and a canonical name that includes them.

    The name is the one string that runs and capsules store, so it must say everything.
    """
    defaults, given = asdict(backend.options), {}
    if settings and not defaults:
        raise VktrainError(f"{name} takes no options.")
    for setting in settings:
        key, _, value = setting.partition("=")
        if not key or not value:
            raise VktrainError(f"an option is key=value, not {setting!r}. The keys are: {', '.join(defaults)}.")
        if key in given:
            raise VktrainError(f"{key} is given twice.")
        given[key] = value
    if given:
        backend.options = parse_as(type(backend.options), defaults | given)
    changed = {key: value for key, value in asdict(backend.options).items() if value != defaults[key]}
    backend.name = ":".join([name, *(f"{key}={_format_option(value)}" for key, value in changed.items())])


def _format_option(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)

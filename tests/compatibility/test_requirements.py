"""CI installs constraints.txt, and a user the newest versions that pyproject.toml admits."""

import ast
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.harness import ROOT

PROJECT = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli").loads(
    (ROOT / "pyproject.toml").read_text()
)["project"]
REQUIRED = {canonicalize_name(each.name): each for each in map(Requirement, PROJECT["dependencies"])}


def imported_at_the_top(path):
    """The packages that importing this module needs. An optional one is imported within a function."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def installed_with(requirements):
    """The distributions that pip installs for these requirements, according to their own metadata."""
    found, pending = set(), list(requirements)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(name)
            pending += map(Requirement, metadata.requires(name) or [])
    return found


def test_a_plain_install_brings_every_package_that_the_source_imports():
    providers, installed = metadata.packages_distributions(), installed_with(REQUIRED.values())
    missing = {
        (package, str(path.relative_to(ROOT)))
        for path in [*ROOT.glob("vktrain/**/*.py"), *ROOT.glob("backends/**/*.py")]
        for package in imported_at_the_top(path)
        if package not in sys.stdlib_module_names and not package.startswith("vktrain")
        if not installed & set(map(canonicalize_name, providers.get(package, [])))
    }
    assert not missing


def test_the_versions_that_the_tests_run_on_are_admitted():
    assert [name for name, each in REQUIRED.items() if metadata.version(name) not in each.specifier] == []


def test_pip_may_not_choose_the_tokenizers_that_has_no_trainers():
    assert list(REQUIRED["tokenizers"].specifier.filter(["0.23.3", "1.0.0"])) == ["0.23.3"]


@pytest.mark.parametrize("name", ["torch", "deepspeed", "torchao"])
def test_pip_may_not_choose_the_next_release_of_a_library_whose_internals_are_used(name):
    extras = [Requirement(each) for extra in PROJECT["optional-dependencies"].values() for each in extra]
    (admitted,) = (each.specifier for each in (*REQUIRED.values(), *extras) if each.name == name)
    tested = Version(metadata.version(name))
    assert list(admitted.filter([tested.public, f"{tested.major}.{tested.minor + 1}"])) == [tested.public]

"""The declared ranges against the versions that are tested, and the private names that we use."""

import ast
import re
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from orchestrator.cluster.ray_internals import RAY_NAMES
from tests.support.installs import ROOT
from workers.private_names import JAX_NAMES, SUPPORTED

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
# We use their private parts, so a range ends before the first release that may change those: at
# this place of the version. Each of JAX's third numbers is a feature release.
NARROW = {"jax": 3, "jaxlib": 3, "ray": 2, "torch": 3, "torchax": 3, "uvicorn": 2, "vllm": 3}


def by_name(lines):
    found = [Requirement(line) for line in lines if line.strip() and not line.startswith("#")]
    return {canonicalize_name(each.name): each for each in found}


def pins(path):
    listed = by_name((ROOT / path).read_text().splitlines())
    return {name: Version(str(each.specifier).removeprefix("==")) for name, each in listed.items()}


MAIN = pins("constraints.txt")
WITH_VLLM = MAIN | pins("tests/vllm_backend/requirements.txt")
DECLARED = by_name(
    [
        *PYPROJECT["build-system"]["requires"],
        *PYPROJECT["project"]["dependencies"],
        *EXTRAS["runai"],
        *EXTRAS["vllm"],
    ]
)
del DECLARED["setuptools"]  # It only builds.


def versions_tested(name):
    if name in by_name(EXTRAS["vllm"]):
        return {WITH_VLLM[name]}
    return {MAIN[name], WITH_VLLM[name]}


@pytest.mark.parametrize("name", DECLARED)
def test_a_range_begins_at_a_tested_series_and_ends_before_an_untested_one(name):
    declared, tested = DECLARED[name].specifier, versions_tested(name)
    assert all(declared.contains(version, prereleases=True) for version in tested)
    (floor,) = (Version(each.version) for each in declared if each.operator in (">=", "=="))
    if name != "protobuf":  # The SDK's users get all that the generated stubs can run on.
        assert (*floor.release, 0)[:2] == min(tested).release[:2]
    *kept, last = max(tested).release[: NARROW.get(name, 1)]
    assert not declared.contains(".".join(map(str, [*kept, last + 1])))


def test_every_test_tool_is_pinned():
    assert by_name(EXTRAS["dev"]).keys() - MAIN.keys() == {"setuptools"}


def test_the_pinned_tpu_compiler_is_the_one_that_jax_asks_for():
    assert MAIN["libtpu"] in by_name(requires("jax"))["libtpu"].specifier


def test_the_error_for_a_missing_name_gives_the_declared_range():
    for name, specifier in SUPPORTED.items():
        assert SpecifierSet(specifier) == DECLARED[name].specifier


def private_imports():
    """The dotted name of each thing that is imported from a private module of some library."""
    for package in ("_sliceway", "orchestrator", "sliceway", "workers"):
        for path in (ROOT / package).rglob("*.py"):
            if "_pb2" in path.name:
                continue
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names = (start + alias.name for alias in node.names)
                    yield from (name for name in names if re.search(r"\._[a-z]", name))


def test_each_private_import_is_from_a_narrow_range_and_checked_at_start():
    checked = [name.replace(":", ".") for name in (*RAY_NAMES, *JAX_NAMES)]
    imported = set(private_imports())
    assert "jax._src.distributed" in imported
    for name in imported:
        library = name.partition(".")[0]
        assert library in NARROW, name
        if library != "torch":  # It is pinned, and a worker imports all of the back end at start.
            assert any(f"{each}.".startswith(f"{name}.") for each in checked), name

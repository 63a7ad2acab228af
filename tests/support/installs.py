"""Builds from a copy of the source, and environments to install into."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGES = Path(sysconfig.get_path("purelib"))
_SOURCE = ["_sliceway", "client", "deploy", "orchestrator", "protos", "sliceway", "workers"]
_SOURCE_FILES = ["LICENSE", "MANIFEST.in", "Makefile", "README.md", "constraints.txt"]


def call(*command, **options):
    command = list(map(str, command))
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def copy_source(folder):
    """The working tree as a fresh clone would have it, so that no build touches the real one."""
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info", "build")
    for name in _SOURCE:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built)
    for name in [*_SOURCE_FILES, "pyproject.toml", "setup.py"]:
        shutil.copy(ROOT / name, folder)
    return folder


def make(source, *arguments):
    """With the tools of this environment, instead of installing another."""
    tools = f"BIN={Path(sys.executable).parent}"
    return call("make", "--old-file=install", tools, *arguments, cwd=source)


def write_command(folder, python=sys.executable):
    """The `sliceway` script that an installer makes from pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["sliceway"].split(":")
    script = folder / "sliceway"
    script.write_text(f"#!{python}\nfrom {module} import {function}\n{function}()\n")
    script.chmod(0o755)
    return script


class Environment:
    """An empty virtual environment."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.programs = folder / "bin"
        self.python = self.programs / "python"
        (self._packages,) = folder.glob("lib/*/site-packages")

    def pip(self, *arguments, **options):
        return call(sys.executable, "-m", "pip", "--python", self.python, *arguments, **options)

    def install(self, *arguments, **options):
        pinned = ["--constraint", ROOT / "constraints.txt"]
        self.pip("install", "--no-compile", *pinned, *arguments, **options)

    def borrow_dependencies(self, folder):
        """Gives it all that the tests' own environment has, except Sliceway."""
        folder.mkdir()
        for entry in _PACKAGES.iterdir():
            if "sliceway" not in entry.name and entry.name not in _SOURCE:
                (folder / entry.name).symlink_to(entry)
        (self._packages / "borrowed.pth").write_text(f"{folder}\n")

    @contextlib.contextmanager
    def with_sliceway(self):
        """Lends it the editable install that `make install` made."""
        script = write_command(self.programs, self.python)
        links = [self._packages / entry.name for entry in _PACKAGES.glob("*sliceway*")]
        for link in links:
            link.symlink_to(_PACKAGES / link.name)
        try:
            yield
        finally:
            for path in [script, *links]:
                path.unlink()

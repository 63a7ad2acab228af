"""Finds and runs the programs that pip cannot install."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import wait_until

ROOT = Path(__file__).parents[2]


def find(name):
    """The program's path. Skips the test if there is none."""
    path = shutil.which(name, path=ROOT / "build" / "kube" / "bin") or shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is neither on PATH nor in build/kube; see docs/kubernetes.md#tests")
    return path


def call(name, *arguments, home, kubeconfig=os.devnull, stdin=None):
    """Runs it out of reach of the user's own clusters, plugins and proxies."""
    return subprocess.run(
        [find(name), *map(str, arguments)],
        env={"HOME": str(home), "KUBECONFIG": str(kubeconfig)},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )


@contextlib.contextmanager
def daemon(name, flags, folder, is_ready, *subcommand):
    """Enters once `is_ready()`, which may raise `OSError` until then."""
    log = folder / f"{name}.log"
    command = [find(name), *subcommand, *(f"--{flag}={value}" for flag, value in flags.items())]

    def ready():
        assert process.poll() is None, log.read_text()[-4000:]
        with contextlib.suppress(OSError):
            return is_ready()

    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env={}, stdout=output, stderr=output)
    try:
        wait_until(ready, 120)
        yield
    finally:
        process.kill()
        process.wait(30)

import platform
import shutil
import subprocess
from pathlib import Path

import jax
import pytest

import workers.kernels

COMPILER = "g++" if platform.machine() == "aarch64" else "aarch64-linux-gnu-g++"


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"{COMPILER} is not installed")
def test_the_kernels_build_for_arm(tmp_path):
    sources = sorted((Path(workers.kernels.__file__).parent / "native").glob("*.cc"))
    library = tmp_path / "native.so"
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,--no-undefined"]
    command = [COMPILER, *flags, "-isystem", jax.ffi.include_dir(), *sources, "-o", library]
    built = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert built.returncode == 0, built.stderr
    assert int.from_bytes(library.read_bytes()[18:20], "little") == 183  # ELF's code for AArch64.

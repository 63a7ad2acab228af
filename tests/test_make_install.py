"""What `make install` says about libtpu. pip is real, and gets its wheels from a folder."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.installs import ROOT

(PIN,) = re.findall(r"^libtpu==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
# It leaves out the project's own install, and puts the rest in a folder.
PIP = f"""#!/bin/sh
case "$*" in *--editable*) exit 0 ;; esac
exec "{sys.executable}" -m pip --isolated "$@" --no-index --find-links wheels --target got
"""


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "constraints.txt", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "wheels").mkdir()
    pip = tmp_path / ".venv" / "bin" / "pip"
    pip.parent.mkdir(parents=True)
    pip.write_text(PIP)
    pip.chmod(0o755)
    return tmp_path


def install(clone):
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 300}
    return subprocess.run(["make", "install"], cwd=clone, env=env, **options)


def wheel_in(clone):
    return clone / "wheels" / f"libtpu-{PIN}-py3-none-any.whl"


def test_an_install_without_libtpu_reads_as_a_success(clone):
    done = install(clone)
    assert (done.returncode, (clone / ".venv" / "installed").exists()) == (0, True)
    assert not re.search("error|warning", done.stdout, re.IGNORECASE), done.stdout
    assert done.stdout.splitlines()[-1].startswith("Sliceway is installed. The optional TPU")


def test_any_other_failure_to_install_libtpu_is_shown(clone):
    wheel_in(clone).write_text("cut off")
    done = install(clone)
    assert done.returncode != 0
    assert re.search("ERROR: Wheel 'libtpu' .* is invalid", done.stdout), done.stdout
    assert not (clone / ".venv" / "installed").exists()


def test_a_libtpu_that_is_on_offer_is_installed(clone):
    with zipfile.ZipFile(wheel_in(clone), "w") as wheel:
        info = f"libtpu-{PIN}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: libtpu\nVersion: {PIN}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    done = install(clone)
    assert (done.returncode, "TPU compiler" in done.stdout) == (0, False), done.stdout
    assert (clone / "got" / info).is_dir()

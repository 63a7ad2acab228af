"""Sliceway beside a user's own modules that have the names of our packages."""

import os
import subprocess
import sys

import pytest

from _sliceway import python_command
from tests.support.clashes import write_application
from tests.support.installs import ROOT, write_command


def run_in(folder, *command):
    """As Ray runs a job: in its working folder, which is first on the import path."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("kind", ["packages", "modules", "plain folders"])
def test_the_command_runs_beside_them(kind, tmp_path):
    command = write_command(tmp_path)
    done = run_in(write_application(tmp_path / "app", kind), command, "serve", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "--pipeline-parallel-size" in done.stdout


def test_a_subprocess_finds_our_packages_and_the_user_s_other_modules(tmp_path):
    write_application(tmp_path)
    (tmp_path / "tool.py").write_text(
        "import sys, workers.errors\nprint(__name__, sys.argv[1:], workers.__file__)"
    )
    done = run_in(tmp_path, *python_command("tool", "-x"))
    assert done.stdout == f"__main__ ['-x'] {ROOT.resolve()}/workers/__init__.py\n", done.stderr


def test_a_script_gets_the_api_and_is_told_which_of_its_modules_that_hides(tmp_path):
    (tmp_path / "workers.py").write_text("")
    (tmp_path / "sliceway").mkdir()
    (tmp_path / "sliceway" / "server.yaml").write_text("")
    (tmp_path / "app.py").write_text("from orchestrator.api import serve\nprint(serve.__name__)")
    done = run_in(tmp_path, sys.executable, "app.py")
    assert (done.returncode, done.stdout) == (0, "serve\n"), done.stderr
    assert done.stderr.count("cannot be imported beside Sliceway") == 1
    assert f"{tmp_path}/workers.py cannot be imported" in done.stderr
    assert "rename it" in done.stderr


@pytest.mark.parametrize("kind", ["packages", "modules"])
def test_a_script_that_has_imported_its_own_is_told_the_clash_and_the_cure(kind, tmp_path):
    write_application(tmp_path, kind, names=["workers"])
    done = run_in(tmp_path, sys.executable, "-c", "import workers, orchestrator.api")
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ImportError: Sliceway needs the name 'workers'")
    assert f"already imported {tmp_path}/workers" in last
    assert "rename it" in last

"""Installs the project as users do. These tests need a package index, and take minutes."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("source", ["wheel", "git", "git, without a compiler"])
def test_a_clean_install_generates(source, smollm, tmp_path, monkeypatch):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # This goes through a source distribution, and so checks that too.
        call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    if "without" in source:
        monkeypatch.setenv("CC", "/no/compiler")
        monkeypatch.setenv("CXX", "/no/compiler")
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / "bin"
    call(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", target)

    flags = ["--temperature", 0, "--max-tokens", 12, "--dtype", "float32", "-pp", 2]
    flags += ["--max-num-seqs", 2, "--max-num-batched-tokens", 2]
    done = run(
        "generate",
        "Snow is",
        "--model",
        smollm,
        *flags,
        program=programs / "sliceway",
        cwd=tmp_path,
    )
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    expected = tokenizer.decode(reference.greedy(smollm, tokenizer.encode("Snow is")))
    assert (done.returncode, done.stdout) == (0, f"{expected}\n"), done.stderr
    assert ("runs plain JAX" if "without" in source else "runs C++") in done.stderr

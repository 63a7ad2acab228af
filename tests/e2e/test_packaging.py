"""Installs the project as users do. These tests need a package index, and take minutes.

They share an environment that begins empty, so only the first pays for the dependencies.
"""

import sys

import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.checkpoints import with_tokenizer
from tests.support.installs import ROOT, Environment, call, copy_source
from tests.support.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def model(tiny, smollm, tmp_path_factory):
    return with_tokenizer(tiny(vocab_size=49152), smollm, tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv"))


@pytest.fixture
def environment(shared):
    yield shared
    shared.pip("uninstall", "--yes", "sliceway")
    assert not any(shared.programs.parent.glob("lib/*/site-packages/workers/**/*.so"))


@pytest.mark.parametrize("source", ["wheel", "git", "git, without a compiler"])
def test_a_clean_install_generates(source, environment, model, tmp_path, monkeypatch):
    # Bytecode is made only for what gets imported, and not at all for pip's build environments.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PIP_COMPILE", "0")
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # This goes through a source distribution, and so checks that too. The installs from git
        # check the build's own requirements.
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path]
        call(*build, copy_source(tmp_path / "source"))
        (target,) = tmp_path.glob("*.whl")
    if "without" in source:
        monkeypatch.setenv("CC", "/no/compiler")
        monkeypatch.setenv("CXX", "/no/compiler")
    environment.install(target)

    flags = ["--temperature", 0, "--max-tokens", 12, "--dtype", "float32", "-pp", 2]
    flags += ["--max-num-seqs", 2, "--max-num-batched-tokens", 2]
    done = run(
        "generate",
        "Snow is",
        "--model",
        model,
        *flags,
        program=environment.programs / "sliceway",
        cwd=tmp_path,
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    expected = tokenizer.decode(reference.greedy(model, tokenizer.encode("Snow is")))
    assert (done.returncode, done.stdout) == (0, f"{expected}\n"), done.stderr
    assert ("runs plain JAX" if "without" in source else "runs C++") in done.stderr

"""These tests need the [vllm] extra. `make test-vllm` runs them in an environment that has it."""

import pytest

from orchestrator.planning import model
from workers.vllm_backend.describing import describe


@pytest.fixture(autouse=True)
def describe_in_this_process(monkeypatch, quick_compiles):
    """Importing vLLM anew for each plan would take most of the tests' time."""
    monkeypatch.setattr(model, "ask_vllm", lambda raw, shapes, timeout_s: describe(raw, shapes))

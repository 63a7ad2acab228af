"""Has vLLM describe a model. It runs in a process of its own, so the controller needs no torch."""

import importlib.util
import pickle
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

from _sliceway import python_command
from workers.errors import ServingError
from workers.specs.config import ModelConfig

INSTALL = 'pip install ".[vllm]", for the controller and on every host'


def has_vllm() -> bool:
    return all(importlib.util.find_spec(name) is not None for name in ("vllm", "torchax"))


def ask_vllm(
    raw: dict[str, Any], shapes: Mapping[str, tuple[int, ...]] | None, timeout_s: float
) -> ModelConfig:
    with tempfile.NamedTemporaryFile(prefix="sliceway-") as reply:
        command = python_command("workers.vllm_backend.describing", reply.name)
        question = pickle.dumps((raw, shapes))
        try:
            done = subprocess.run(command, input=question, capture_output=True, timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise ServingError(f"vLLM took over {timeout_s:g} s (--startup-timeout)") from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:1000]
            raise ServingError(f"vLLM failed with exit code {done.returncode}: {cause}")
        answer: ModelConfig | ServingError = pickle.load(reply)
    if isinstance(answer, ServingError):
        raise answer
    return answer

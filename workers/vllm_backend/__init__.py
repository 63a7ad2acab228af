"""Runs vLLM's PyTorch model classes as JAX, through torchax. Nothing else imports torch or vLLM."""

import os

# vLLM reads these, and looks for its platform, as it is imported.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_PLUGINS": "", "TORCHDYNAMO_DISABLE": "1"}

from workers.vllm_backend import platform  # noqa: F401

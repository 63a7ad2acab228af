"""Settings for libraries that only a command, which owns its process, may make."""

import os
import sys


def spare_transformers() -> None:
    """It imports torch if it can, which costs seconds and is of no use to a tokenizer."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

"""Sets a worker's environment variables, which has to happen before JAX is imported."""

import fnmatch
import os
from collections.abc import Mapping


def apply_environment(wanted: Mapping[str, str | None]) -> tuple[str, ...]:
    """Returns what was there and had to change, as NAME=OLD."""
    overridden = []
    for pattern, value in wanted.items():
        for name in fnmatch.filter(list(os.environ), pattern):
            if (old := os.environ.pop(name)) != value:
                overridden.append(f"{name}={old}")
        if value is not None:
            os.environ[pattern] = value
    return tuple(overridden)

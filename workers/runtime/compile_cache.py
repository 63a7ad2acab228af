"""Keeps compiled programs on disk, and counts what is compiled."""

import os
from pathlib import Path

import jax


def enable_compile_cache(folder: str | None) -> None:
    if folder is None:
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or f"{caches}/sliceway/programs"
    jax.config.update("jax_compilation_cache_dir", folder)
    # By default JAX keeps only programs that were slow to compile; we have many quick ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class CompileCounter:
    """Counts every program that JAX builds in this process, ours or not."""

    def __init__(self) -> None:
        self.built = 0
        self.from_cache = 0
        jax.monitoring.register_event_duration_secs_listener(self._record)

    def _record(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            self.built += 1
        elif event == "/jax/compilation_cache/cache_retrieval_time_sec":
            self.from_cache += 1

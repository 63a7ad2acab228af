"""Records a JAX trace of this host while it serves."""

import tempfile
import threading
import time
from pathlib import Path

import jax

from workers.errors import ServingError

_SUFFIXES = ("xplane.pb", "trace.json.gz")


class Tracer:
    """Hosts share no file system, so a trace is kept here until it has been read to its end."""

    def __init__(self) -> None:
        self._recording = threading.Lock()
        self._files: dict[str, bytes] = {}

    def record(self, seconds: float) -> dict[str, int]:
        if not self._recording.acquire(blocking=False):
            raise ServingError("an earlier trace is still being recorded")
        try:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow every step, and swell the trace.
            with tempfile.TemporaryDirectory(prefix="sliceway-trace-") as folder:
                with jax.profiler.trace(folder, profiler_options=options):
                    time.sleep(seconds)
                self._files = {
                    suffix: path.read_bytes()
                    for suffix in _SUFFIXES
                    for path in Path(folder).rglob(f"*.{suffix}")
                }
            return {suffix: len(data) for suffix, data in self._files.items()}
        finally:
            self._recording.release()

    def read(self, suffix: str, start: int, size: int) -> bytes:
        data = self._files[suffix]
        if start + size >= len(data):
            del self._files[suffix]
        return data[start : start + size]

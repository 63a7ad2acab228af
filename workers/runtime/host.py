"""One host's part of a stage, from starting JAX to serving."""

import gc
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from workers.checkpoint.sources import OnProgress
from workers.errors import LayoutError, ServingError
from workers.kernels.cpu import available_instruction_sets
from workers.messages.startup import (
    HostFacts,
    HostSetup,
    LoadReport,
    StagePlan,
    TableUse,
    WarmReport,
)
from workers.runtime.devices import device_bytes, start_jax
from workers.runtime.kernel_check import check_kernels
from workers.runtime.links import Inbox, Link
from workers.runtime.stage import Stage
from workers.runtime.step_loop import StepLoop


class Host:
    """Its methods are the steps of start-up, in order."""

    def __init__(self, setup: HostSetup, on_progress: OnProgress) -> None:
        self._setup, self._on_progress = setup, on_progress
        enable_compile_cache(setup.compile_cache_dir)
        self._programs = CompileCounter()
        self._built_when_warm: int | None = None
        self._mesh = start_jax(setup)
        self.tracer = Tracer()

    def facts(self) -> HostFacts:
        native = self._setup.platform == "cpu" and bool(available_instruction_sets())
        kind = jax.local_devices()[0].device_kind
        return HostFacts(os.getpid(), kind, device_bytes(self._setup), native)

    def load(self, plan: StagePlan) -> LoadReport:
        self._stage = Stage(plan, self._mesh, self._setup.kernels)
        return self._stage.load(self._on_progress)

    def allocate(self) -> None:
        self._runner = self._stage.allocate()

    def compile(self) -> None:
        self._runner.compile(self._on_progress)
        for model in self._stage.models:
            plan = model.plan
            check_kernels(
                model.kernels, plan.layout.config, plan.limits.page_size, bool(model.adapters)
            )

    def warm_up(self) -> WarmReport:
        try:
            self._runner.warm_up()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise LayoutError(
                "the largest step does not fit beside the weights and the KV cache. Lower "
                "--gpu-memory-utilization or --max-num-batched-tokens."
            ) from error
        # What exists now lives on. Without this, each full collection pauses a step to walk it.
        gc.collect()
        gc.freeze()
        built = self._built_when_warm = self._programs.built
        cached = self._programs.from_cache
        return WarmReport(self._stage.programs.kernels.name, built - cached, cached)

    def step_loop(self, inbox: Inbox, links: Sequence[Link], back: Sequence[Link]) -> StepLoop:
        return StepLoop(self._runner, inbox, links, back, self._stage.programs.plan.is_first)

    def table_use(self) -> TableUse:
        return self._stage.lookups.use() if self._stage.lookups else TableUse()

    def compilations_since_warm(self) -> int:
        return 0 if self._built_when_warm is None else self._programs.built - self._built_when_warm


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

"""One host's part of a stage, from starting JAX to serving."""

import gc
import os
from collections.abc import Sequence

import jax

from workers.checkpoint.sources import OnProgress
from workers.errors import LayoutError
from workers.kernels.cpu import available_instruction_sets
from workers.messages import HostFacts, HostSetup, LoadReport, StagePlan, TableUse, WarmReport
from workers.runtime.compile_cache import CompileCounter, enable_compile_cache
from workers.runtime.devices import device_bytes, start_jax
from workers.runtime.kernel_check import check_kernels
from workers.runtime.links import Inbox, Link
from workers.runtime.stage import Stage
from workers.runtime.step_loop import StepLoop
from workers.runtime.tracer import Tracer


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
            check_kernels(model.kernels, model.plan.limits.page_size, bool(model.adapters))

    def rehearse(self) -> WarmReport:
        try:
            self._runner.rehearse()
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

"""Puts a stage together: its programs, its weights and its runner, and those of any draft."""

from dataclasses import replace

from jax.sharding import Mesh

from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.kernels.choice import choose_kernels
from workers.kernels.plain import Kernels
from workers.loading.loader import load_stage
from workers.loading.tables import load_tables
from workers.messages.startup import KernelChoice, LoadReport, StagePlan
from workers.runtime.programs import StagePrograms
from workers.runtime.runner import Runner, StageRunner
from workers.runtime.spec_decode import SpecDecodeRunner, draft_programs
from workers.tables.lookups import Lookups


class Stage:
    """It is built before its weights are read, so that a model which cannot run costs no load."""

    def __init__(
        self, plan: StagePlan, mesh: Mesh, choice: KernelChoice, kernels: Kernels | None = None
    ) -> None:
        self.programs = StagePrograms(
            plan, mesh, kernels or choose_kernels(plan.layout.sharding, choice)
        )
        self.draft = draft_programs(plan, mesh, choice)
        self.lookups: Lookups | None = None

    @property
    def models(self) -> list[StagePrograms]:
        return [self.programs, self.draft] if self.draft else [self.programs]

    def load(self, on_progress: OnProgress = ignore_progress) -> LoadReport:
        loaded = [load_stage(each.plan, each.mesh, on_progress) for each in self.models]
        self._weights = [weights for weights, _ in loaded]
        report = replace(loaded[0][1], draft=loaded[1][1] if self.draft else None)
        plan, mesh = self.programs.plan, self.programs.mesh
        self.lookups, tables, report = load_tables(plan, mesh, report, on_progress)
        self._weights[0] |= tables
        return report

    def allocate(self) -> Runner:
        runner = StageRunner(self.programs, self._weights[0], self.lookups)
        return SpecDecodeRunner(runner, self.draft, self._weights[1]) if self.draft else runner

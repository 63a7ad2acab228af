"""Forms one replica's pipeline, and forms it again around the stages that survive a failure."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager

import ray

from orchestrator.cluster.channel import Channel, LoraCacheIndex, open_channel
from orchestrator.cluster.deployment import Deployment
from orchestrator.cluster.ray_internals import await_chips
from orchestrator.cluster.worker_group import (
    PipelineFailure,
    ShowProgress,
    WorkerGroup,
    WorkerHandle,
    spawn_worker,
)
from workers.messages.startup import HostSetup

logger = logging.getLogger(__name__)


class Pipeline:
    """A stage's hosts share a JAX process group, so they fail together, as do a TPU slice's."""

    def __init__(self, replica: int, deployment: Deployment, show: ShowProgress) -> None:
        self.replica, self._deployment, self._show = replica, deployment, show
        self._settings = deployment.settings
        self.label = f"replica {replica} " if self._settings.data_parallel_size > 1 else ""
        self.stages: list[list[WorkerHandle]] = [[] for _ in range(self._settings.stages)]
        self._doubtful_nodes: set[str] = set()
        self._steps_sent = 0

    @property
    def workers(self) -> list[WorkerHandle]:
        return [worker for stage in self.stages for worker in stage]

    async def spawn(self, timeout_s: float) -> None:
        """Starts workers for the stages that have none."""
        empty = [number for number, stage in enumerate(self.stages) if not stage]
        each = self._settings.hosts_per_stage
        pool = self._deployment.hosts
        hosts = iter(await pool.reserve(len(empty) * each, timeout_s, self._doubtful_nodes))
        self._doubtful_nodes.clear()
        for stage in empty:
            self.stages[stage] = [
                spawn_worker(self.label, stage, n, next(hosts)) for n in range(each)
            ]

    def kill(self, stages: Iterable[int]) -> None:
        """Kills these stages' workers, any that were only half prepared, and their slices'."""
        half = (worker.stage for worker in self.workers if worker.warm is None)
        lost = {*stages, *half}
        slices = {m.host.tpu_slice for m in self.workers if m.stage in lost} - {None}
        for number in lost | {m.stage for m in self.workers if m.host.tpu_slice in slices}:
            workers, self.stages[number] = self.stages[number], []
            for worker in workers:
                ray.kill(worker.actor)
                self._deployment.hosts.release(worker.host)
                self._doubtful_nodes.add(worker.host.node_id)

    def close(self) -> None:
        self.kill(range(len(self.stages)))

    async def settle(self) -> bool:
        """Waits until the survivors are done with their old steps. False if one had to go."""
        survivors = [stage for stage in self.stages if stage and stage[0].warm]
        return all(await asyncio.gather(*map(self._settle_stage, survivors)))

    @asynccontextmanager
    async def formed(self, enter: Callable[[str], None]) -> AsyncIterator[Channel]:
        """Begins an epoch: opens the links, prepares new workers, and sets all running.

        `enter` is told the name of each phase as it begins.
        """
        everyone = self._group(self.workers)
        lora_cache = LoraCacheIndex(self._deployment.plans, self._settings.cpu_loras)
        # The links come first, so that a firewall costs seconds, and not a load or JAX's patience.
        async with open_channel(self.stages, everyone, self._settings, lora_cache) as channel:
            if new := [worker for worker in self.workers if worker.warm is None]:
                await self._prepare(self._group(new), enter)
            try:
                await everyone.call("getting ready", lambda m: m.actor.begin.remote())
                yield channel
            finally:
                self._steps_sent = channel.sent

    def _group(self, workers: Sequence[WorkerHandle]) -> WorkerGroup:
        return WorkerGroup(workers, self._settings, self._show)

    async def _settle_stage(self, stage: list[WorkerHandle]) -> bool:
        # A lone host drops its old steps. Several must all run them, and may be stuck in them.
        steps, patience_s = 0, self._settings.step_timeout
        if len(stage) > 1:
            steps, patience_s = self._steps_sent, self._settings.failure_timeout
        try:
            group = self._group(stage)
            await group.call("ending old steps", lambda m: m.actor.settle.remote(steps), patience_s)
        except PipelineFailure as failure:
            logger.warning("%s", failure)
            self.kill(failure.stages)
            return False
        return True

    async def _prepare(self, group: WorkerGroup, enter: Callable[[str], None]) -> None:
        await self._start_jax(group)
        plans = self._deployment.plan_for(self.stages)

        enter("loading weights")
        loads = await group.call("loading", lambda m: m.actor.load.remote(plans[m.stage]))
        for worker, load in loads.items():
            worker.load = load
        await self._deployment.check_weights(self.stages)

        enter("allocating the KV cache")
        await group.call("allocating", lambda m: m.actor.allocate.remote())

        enter("warming up")
        # All compile before any runs, or the first to finish would time out in a collective.
        await group.call("compiling", lambda m: m.actor.compile.remote())
        reports = await group.call("running the largest step", lambda m: m.actor.warm_up.remote())
        for worker, warm in reports.items():
            worker.warm = warm
            logger.info(
                "%s runs %s kernels; compiled %d programs and took %d from the cache",
                *(worker.name, warm.kernels, warm.programs_compiled, warm.programs_from_cache),
            )

    async def _start_jax(self, group: WorkerGroup) -> None:
        settings, pool = self._settings, self._deployment.hosts
        proposals = await group.call(
            "starting", lambda m: m.actor.propose_coordinator.remote(m.host.address)
        )

        def setup(worker: WorkerHandle) -> HostSetup:
            return HostSetup(
                platform=pool.platform,
                kernels=settings.kernels,
                devices=settings.host_devices,
                address=worker.host.address,
                rank=worker.rank,
                hosts=settings.hosts_per_stage,
                coordinator=proposals[self.stages[worker.stage][0]],
                neighbours=pool.workers_at(worker.host.address),
                compile_cache_dir=settings.compile_cache_dir,
                timeout_s=settings.startup_timeout,
                environment=pool.environment(
                    [m.host for m in self.stages[worker.stage]], worker.rank
                ),
            )

        if pool.platform == "tpu":
            await group.call("waiting for the chips", lambda m: await_chips(m.actor))
        found = await group.call("starting JAX", lambda m: m.actor.start.remote(setup(m)))
        for worker, facts in found.items():
            worker.facts = facts
            if facts.overridden:
                logger.info(
                    "%s had these variables replaced: %s", worker.name, " ".join(facts.overridden)
                )

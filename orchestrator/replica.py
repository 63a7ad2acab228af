"""Keeps one replica serving: runs it, and after a failure forms it again."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from orchestrator.cluster.channel import Channel
from orchestrator.cluster.deployment import Deployment
from orchestrator.cluster.pipeline import Pipeline
from orchestrator.cluster.placement.pool import HostShortage
from orchestrator.cluster.watch import Watch
from orchestrator.cluster.worker_group import (
    HostLost,
    NodeDraining,
    PipelineFailure,
    take_heartbeats,
)
from orchestrator.engine.core import EngineCore, EngineCoreFault
from orchestrator.engine.router import Router
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.tasks import first_of
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_STABLE_S = 60  # A pipeline that lasted this long was sound, even if it had nothing to do.
_LONGEST_BACKOFF_S = 30
_POLL_S = 0.05


class Replica:
    """`changed` is called whenever `core`, `phase` or `failure` does."""

    def __init__(
        self,
        pipeline: Pipeline,
        deployment: Deployment,
        router: Router,
        changed: Callable[[], None],
        all_given_up: Callable[[], bool],
    ) -> None:
        self.pipeline, self.deployment, self._router = pipeline, deployment, router
        self._settings, self._changed = deployment.settings, changed
        self._all_given_up = all_given_up
        self.core: EngineCore | None = None  # Set while it serves.
        self.phase = "placing workers"
        self.failure = ""  # The latest one.
        self.failed_at = 0.0
        self._down_since = 0.0
        self.recoveries = 0
        self.given_up = False  # It still tries, for as long as some other replica has not.
        self.has_served = asyncio.Event()
        self._failures_in_a_row = 0

    @property
    def takes_requests(self) -> bool:
        return self.core is not None and not self.core.retiring

    async def run(self) -> None:
        """Serves on the spawned pipeline. Raises if it cannot start, or if recovery gives up."""
        while True:
            try:
                if self.failure:
                    await self._respawn()
                async with self.pipeline.formed(self._enter) as channel:
                    await self._serve(channel)
            except ServingError as error:
                # What goes wrong in a first start would go wrong again, unless it is a lost host.
                if not (self.has_served.is_set() or isinstance(error, HostLost)):
                    raise
                await self._back_off(error)

    async def _respawn(self) -> None:
        self._enter("waiting for hosts")
        await self.pipeline.spawn(self._settings.recovery_timeout)
        while not await self.pipeline.settle():
            await self.pipeline.spawn(self._settings.recovery_timeout)
        self._enter("starting workers")

    async def _serve(self, channel: Channel) -> None:
        settings, scheduler_config = (
            self._settings,
            self.deployment.scheduler_config(self.pipeline.stages),
        )
        limits = self.deployment.plans[0].limits
        speculation = self.deployment.speculation()
        scheduler = Scheduler(limits, scheduler_config, settings.enable_prefix_caching, speculation)
        diagnose = self._table_fault if limits.tokens_back else None
        core = EngineCore(scheduler, channel, self.pipeline.replica, diagnose, self._note_failure)

        async def work() -> None:
            await core.probe()
            if self.has_served.is_set():
                self.recoveries += 1
                seconds = time.monotonic() - self._down_since
                logger.info(
                    "The %spipeline serves again after %.1f s", self.pipeline.label, seconds
                )
            self.core, self.given_up = core, False
            self._router.attach(core)
            self.has_served.set()
            self._changed()
            await core.run(self._router.deliver)

        began = time.monotonic()
        watch = Watch(self.pipeline.stages, channel, settings)
        try:
            await first_of(watch.run(partial(self._wind_down, core)), work())
        except ServingError as error:
            if self.core is not None:
                self.core, self._down_since = None, time.monotonic()
                found_culprit = self._detach(core, error)
                if found_culprit or core.tokens_made or self._down_since - began > _STABLE_S:
                    self._failures_in_a_row = 0
            raise
        finally:
            core.close()

    def _detach(self, core: EngineCore, error: ServingError) -> bool:
        """Takes a broken engine core out of service. True if a request is found to be the cause."""
        if isinstance(error, EngineCoreFault):
            self._router.abandon(core, str(error))
            return False
        crashed = isinstance(error, PipelineFailure) and error.stages
        crash = str(error) if crashed and not isinstance(error, NodeDraining) else None
        return self._router.detach(core, crash)

    def _note_failure(self, cause: str) -> None:
        self.failure = cause
        self.failed_at = time.monotonic()

    async def _table_fault(self) -> str:
        heartbeats = await take_heartbeats(self.pipeline.workers)
        faults = (f"{m.name}: {p.tables.fault}" for m, p in heartbeats.items() if p.tables.fault)
        if (fault := next(faults, "")) and fault != self.failure:
            logger.error("%s. Requests that need it fail until it is put back.", fault)
            self._note_failure(fault)
        return fault

    async def _wind_down(self, core: EngineCore, cause: str) -> None:
        """Unless another replica can take them over, open requests get time to finish here."""
        core.retiring = True
        self._note_failure(cause)
        self._enter("finishing open requests")
        deadline, scheduler = self.failed_at + self._settings.drain_timeout, core.scheduler
        while not self._router.open_cores and time.monotonic() < deadline:
            if not (scheduler.num_running or scheduler.num_waiting):
                return
            await asyncio.sleep(_POLL_S)

    async def _back_off(self, error: ServingError) -> None:
        self._note_failure(str(error))
        self.pipeline.kill(error.stages if isinstance(error, PipelineFailure) else ())
        logger.error("%s", error)
        self._failures_in_a_row += 1
        self.phase = "backing off"
        self._changed()
        times = self._failures_in_a_row
        self.given_up = isinstance(error, HostShortage) or times > self._settings.max_recoveries
        if self.given_up and (self._all_given_up() or not self.has_served.is_set()):
            raise ServingError(f"giving up after {times} failure(s) in a row: {error}") from error
        if times > 1:
            await asyncio.sleep(min(2.0 ** min(times - 3, 10), _LONGEST_BACKOFF_S))

    def _enter(self, phase: str) -> None:
        text = self.pipeline.label + phase
        logger.info("%s", text[0].upper() + text[1:])
        self.phase = phase
        self._changed()

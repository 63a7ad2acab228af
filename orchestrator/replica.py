"""Keeps one replica serving: runs an epoch, and after each failure begins another."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from orchestrator.cluster import worker_group
from orchestrator.cluster.channel import Channel
from orchestrator.cluster.pipeline import Pipeline, Watch
from orchestrator.cluster.placement import HostShortage
from orchestrator.cluster.worker_group import HostLost, NodeDraining, PipelineFailure
from orchestrator.engine.core import EngineCore, EngineCoreFault
from orchestrator.engine.router import Router
from orchestrator.tasks import first_of, poll
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_STABLE_S = 60  # A pipeline that lasted this long was sound, even if it had nothing to do.
_LONGEST_BACKOFF_S = 30


class Replica:
    """A pipeline and its engine core. `changed` is called when `core`, `phase` or `failure` do."""

    def __init__(
        self,
        pipeline: Pipeline,
        router: Router,
        changed: Callable[[], None],
        all_given_up: Callable[[], bool],
    ) -> None:
        self.pipeline = pipeline
        self._settings = pipeline.deployment.settings
        self._router = router
        self._changed = changed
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
        """Serves until cancelled. Raises if the pipeline cannot start, or recovery gives up."""
        while True:
            try:
                async with self.pipeline.epoch(self._enter) as channel:
                    await self._serve(channel)
            except ServingError as error:
                # What goes wrong in a first start would go wrong again, unless it is a lost host.
                if not (self.has_served.is_set() or isinstance(error, HostLost)):
                    raise
                await self._back_off(error)
                self._enter("waiting for hosts")

    async def _serve(self, channel: Channel) -> None:
        plan = self.pipeline.plan
        scheduler = self.pipeline.deployment.make_scheduler(plan)
        diagnose = self._table_fault if plan.stages[0].limits.tokens_back else None
        core = EngineCore(scheduler, channel, self.pipeline.replica, diagnose, self._note_failure)

        async def work() -> None:
            await core.probe()
            if self.has_served.is_set():
                self.recoveries += 1
                down_s = time.monotonic() - self._down_since
                logger.info("The %spipeline serves again after %.1f s", self.pipeline.label, down_s)
            self.core = core
            self.given_up = False
            self._router.attach(core)
            self.has_served.set()
            self._changed()
            await core.run(self._router.deliver)

        began = time.monotonic()
        watch = Watch(self.pipeline, channel)
        try:
            await first_of(watch.run(partial(self._wind_down, core)), work())
        except ServingError as error:
            if self.core is not None:
                self.core = None
                self._down_since = time.monotonic()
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
        heartbeats = await worker_group.take_heartbeats(self.pipeline.workers)
        faults = (f"{w.name}: {p.tables.fault}" for w, p in heartbeats.items() if p.tables.fault)
        if (fault := next(faults, "")) and fault != self.failure:
            logger.error("%s. Requests that need it fail until it is put back.", fault)
            self._note_failure(fault)
        return fault

    async def _wind_down(self, core: EngineCore, cause: str) -> None:
        """Gives open requests time to finish here, unless another replica can take them over."""
        core.retiring = True
        self._note_failure(cause)
        self._enter("finishing open requests")

        def can_go() -> bool:
            is_idle = not (core.scheduler.num_running or core.scheduler.num_waiting)
            return is_idle or bool(self._router.open_cores)

        await poll(can_go, self._settings.drain_timeout)

    async def _back_off(self, error: ServingError) -> None:
        self._note_failure(str(error))
        self.pipeline.vacate(error.stages if isinstance(error, PipelineFailure) else ())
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

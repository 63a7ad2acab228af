"""Notices when a serving pipeline breaks, whether it is busy or idle, and says where and how."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from orchestrator.cluster.channel import CONTROLLER, Channel
from orchestrator.cluster.eviction import until_draining
from orchestrator.cluster.worker_group import (
    HEARTBEAT_S,
    NodeDraining,
    PipelineFailure,
    WorkerHandle,
    explained,
    monitor_heartbeat,
)
from orchestrator.config.settings import Settings
from orchestrator.tasks import first_of
from workers.messages.startup import Heartbeat

# A dying worker's links close a moment before Ray reports it, which is the better account.
_CUT_GRACE_S = 0.5


class Watch:
    def __init__(
        self, stages: Sequence[Sequence[WorkerHandle]], channel: Channel, settings: Settings
    ) -> None:
        self._stages, self._channel, self._settings = stages, channel, settings
        self._workers = [worker for stage in stages for worker in stage]
        self._heartbeats: dict[WorkerHandle, Heartbeat] = {}

    async def run(self, wind_down: Callable[[str], Awaitable[None]]) -> None:
        """Raises `PipelineFailure`. A draining node counts as one after `wind_down(cause)`."""
        heard = self._heartbeats.__setitem__
        await first_of(
            *(explained(m, "serving", m.actor.watch.remote()) for m in self._workers),
            *(monitor_heartbeat(m, "serving", self._settings, heard) for m in self._workers),
            self._watch_links(),
            self._watch_steps(),
            self._watch_nodes(wind_down),
        )
        raise PipelineFailure("a worker stopped running steps")

    async def _watch_links(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            cut = [(CONTROLLER, address) for address in self._channel.cut_links()]
            cut += [
                (m.name, address) for m, p in self._heartbeats.items() for address in p.cut_links
            ]
            if cut:
                await asyncio.sleep(_CUT_GRACE_S)
                sender, address = cut[0]
                receiver = self._channel.names[address]
                raise PipelineFailure(f"the link from {sender} to {receiver} is cut")

    async def _watch_steps(self) -> None:
        """A step may be slow as long as every host of some stage is working on it."""
        channel, settings = self._channel, self._settings
        last: object = None
        still_s = 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            counts = {
                m: (heartbeat.started, heartbeat.finished)
                for m, heartbeat in self._heartbeats.items()
            }
            now = (channel.received, counts)
            still_s = (
                still_s + HEARTBEAT_S if now == last and channel.sent > channel.received else 0
            )
            last = now
            busy = [m for m, (started, finished) in counts.items() if started > finished]
            working = any(all(worker in busy for worker in stage) for stage in self._stages)
            if still_s < (settings.step_timeout if working else settings.stall_timeout):
                continue
            names = ", ".join(worker.name for worker in busy)
            if working:
                cause = f"{names} spent over {still_s:g} s on one step (--step-timeout)"
            elif busy:
                cause = (
                    f"{names} is stuck in a collective that the stage's other hosts never joined"
                )
            else:
                cause = f"step {channel.received} was lost between the hosts"
            raise PipelineFailure(cause, [worker.stage for worker in busy])

    async def _watch_nodes(self, wind_down: Callable[[str], Awaitable[None]]) -> None:
        nodes = await until_draining({worker.host.node_id for worker in self._workers})
        leaving = [worker for worker in self._workers if worker.host.node_id in nodes]
        cause = f"the node of {leaving[0].name} is draining"
        await wind_down(cause)
        raise NodeDraining(cause, [worker.stage for worker in leaving])

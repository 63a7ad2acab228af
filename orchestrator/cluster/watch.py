"""Notices when a serving pipeline breaks, whether it is busy or idle, and says where and how."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from orchestrator.cluster.channel import CONTROLLER, Channel
from orchestrator.cluster.eviction import until_draining
from orchestrator.cluster.members import (
    PULSE_S,
    Member,
    NodeDraining,
    PipelineFailure,
    explained,
    keep_pulse,
)
from orchestrator.settings import Settings
from orchestrator.tasks import first_of
from workers.messages import Pulse

# A dying worker's links close a moment before Ray reports it, which is the better account.
_CUT_GRACE_S = 0.5


class Watch:
    def __init__(
        self, stages: Sequence[Sequence[Member]], channel: Channel, settings: Settings
    ) -> None:
        self._stages, self._channel, self._settings = stages, channel, settings
        self._members = [member for stage in stages for member in stage]
        self._pulses: dict[Member, Pulse] = {}

    async def run(self, wind_down: Callable[[str], Awaitable[None]]) -> None:
        """Raises `PipelineFailure`. A draining node counts as one after `wind_down(cause)`."""
        heard = self._pulses.__setitem__
        await first_of(
            *(explained(m, "serving", m.actor.watch.remote()) for m in self._members),
            *(keep_pulse(m, "serving", self._settings, heard) for m in self._members),
            self._watch_links(),
            self._watch_steps(),
            self._watch_nodes(wind_down),
        )
        raise PipelineFailure("a worker stopped running steps")

    async def _watch_links(self) -> None:
        while True:
            await asyncio.sleep(PULSE_S)
            cut = [(CONTROLLER, address) for address in self._channel.cut_links()]
            cut += [(m.name, address) for m, p in self._pulses.items() for address in p.cut_links]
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
            await asyncio.sleep(PULSE_S)
            counts = {m: (pulse.started, pulse.finished) for m, pulse in self._pulses.items()}
            now = (channel.received, counts)
            still_s = still_s + PULSE_S if now == last and channel.sent > channel.received else 0
            last = now
            busy = [m for m, (started, finished) in counts.items() if started > finished]
            working = any(all(member in busy for member in stage) for stage in self._stages)
            if still_s < (settings.step_timeout if working else settings.stall_timeout):
                continue
            names = ", ".join(member.name for member in busy)
            if working:
                cause = f"{names} spent over {still_s:g} s on one step (--step-timeout)"
            elif busy:
                cause = (
                    f"{names} is stuck in a collective that the stage's other hosts never joined"
                )
            else:
                cause = f"step {channel.received} was lost between the hosts"
            raise PipelineFailure(cause, [member.stage for member in busy])

    async def _watch_nodes(self, wind_down: Callable[[str], Awaitable[None]]) -> None:
        nodes = await until_draining({member.host.node_id for member in self._members})
        leaving = [member for member in self._members if member.host.node_id in nodes]
        cause = f"the node of {leaving[0].name} is draining"
        await wind_down(cause)
        raise NodeDraining(cause, [member.stage for member in leaving])

"""Wires up a pipeline's links, and is the controller's end of them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

import ray

from orchestrator.cluster.crew import Crew, Member
from workers.errors import ServingError
from workers.messages import Step, StepResult, Wiring
from workers.runtime.links import Inbox, Link, encode


class Channel:
    """Steps go to every host. Results come from the first host of the last stage."""

    def __init__(self, links: Sequence[Link], inbox: Inbox) -> None:
        self._links, self._inbox = links, inbox

    def send(self, step: Step) -> None:
        message = encode(step)
        for link in self._links:
            link.send_encoded(message)

    async def receive(self) -> StepResult:
        while True:
            message, _ = await self._inbox.receive_async()
            if isinstance(message, StepResult):
                return message


@asynccontextmanager
async def open_channel(crew: Crew, timeout_s: float) -> AsyncIterator[Channel]:
    """Opens every link, and fails with both ends of each that stays silent."""
    epoch, host = secrets.token_bytes(16), ray.util.get_node_ip_address()
    controller, reporter = f"the controller ({host})", crew.stages[-1][0]
    with ExitStack() as stack:
        inbox = stack.enter_context(closing(Inbox(host, epoch)))
        addresses = await crew.call(
            "listening", lambda m: m.actor.listen.remote(m.host.address, epoch)
        )
        links = [
            stack.enter_context(closing(Link(a, epoch, controller))) for a in addresses.values()
        ]

        def wiring(member: Member) -> Wiring:
            # A stage's hosts all hold the same activations, so each feeds its counterpart.
            line = [stage[member.rank] for stage in crew.stages]
            before, after = line[: member.stage][-1:], line[member.stage + 1 :][:1]
            receivers = [inbox.address] if member is reporter else [addresses[m] for m in after]
            leader, *followers = crew.stages[member.stage]
            peers = () if member is leader else (addresses[leader],)
            senders = [m.name for m in before + (followers if member is leader else [])]
            return Wiring(member.name, (controller, *senders), tuple(receivers), peers)

        unheard = await crew.call("linking", lambda m: m.actor.connect.remote(wiring(m), timeout_s))
        blocked = [
            f"from {sender} to {member.name}, which listens on {addresses[member]}"
            for member, senders in unheard.items()
            for sender in senders
        ]
        if await asyncio.to_thread(inbox.await_senders, [reporter.name], timeout_s):
            blocked.append(
                f"from {reporter.name} to {controller}, which listens on {inbox.address}"
            )
        if blocked:
            raise ServingError(
                f"a link is blocked: nothing arrived in {timeout_s:g} s {'; nor '.join(blocked)}. "
                "Allow TCP between these hosts."
            )
        yield Channel(links, inbox)

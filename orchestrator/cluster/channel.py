"""Wires up a pipeline's links, and is the controller's end of them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

import ray

from orchestrator.cluster.crew import Crew
from orchestrator.cluster.members import Member, PipelineFailure
from orchestrator.cluster.shelves import Shelves
from orchestrator.settings import Settings
from workers.loading.adapters import Adapter
from workers.messages import Hello, Step, StepResult, Wiring
from workers.runtime.links import AsyncInbox, Link, encode

CONTROLLER = "the controller"


class Channel:
    """Steps go to every host. Results come from the first host of the last stage."""

    def __init__(
        self,
        stages: Sequence[Mapping[str, Link]],
        inbox: AsyncInbox,
        names: Mapping[str, str],
        shelves: Shelves,
    ) -> None:
        self._links = {address: link for stage in stages for address, link in stage.items()}
        self._stages, self._inbox, self._shelves = stages, inbox, shelves
        self.names = names  # Who listens at each address.
        self.sent = 0
        self.received = 0

    def send(self, step: Step) -> None:
        message = encode(step)
        for link in self._links.values():
            link.send_encoded(message)
        self.sent += 1

    def fill(self, slot: int, adapter: Adapter) -> None:
        for stage, message in zip(self._stages, self._shelves.fill(slot, adapter), strict=True):
            for link in stage.values():
                link.send_tensors(*message)

    async def receive(self) -> StepResult:
        while True:
            message, _ = await self._inbox.receive()
            if isinstance(message, StepResult):
                self.received += 1
                return message

    def cut_links(self) -> list[str]:
        return [address for address, link in self._links.items() if link.was_cut()]


@asynccontextmanager
async def open_channel(
    stages: Sequence[Sequence[Member]], crew: Crew, settings: Settings, shelves: Shelves
) -> AsyncIterator[Channel]:
    """Opens every link under a new epoch, and fails with both ends of each that stays silent."""
    epoch, host = secrets.token_bytes(16), ray.util.get_node_ip_address()
    controller, reporter = f"{CONTROLLER} ({host})", stages[-1][0]
    timeout_s, patience_s = settings.link_timeout, settings.link_silence_timeout
    with ExitStack() as stack:
        inbox = stack.enter_context(closing(AsyncInbox(host, epoch)))
        addresses: dict[Member, str] = await crew.call(
            "listening", lambda m: m.actor.listen.remote(m.host.address, epoch)
        )
        links = {
            address: stack.enter_context(closing(Link(address, epoch, controller, patience_s)))
            for address in addresses.values()
        }

        def wiring(member: Member) -> Wiring:
            # A stage's hosts all hold the same activations, so each feeds its counterpart.
            line = [stage[member.rank] for stage in stages]
            # The line is a ring, in which the last stage's tokens go back to the first.
            before = [line[member.stage - 1]] if len(line) > 1 else []
            after = line[member.stage + 1 :][:1]
            receivers = [inbox.address] if member is reporter else [addresses[m] for m in after]
            back = (addresses[line[0]],) if before and not after else ()
            leader, *followers = stages[member.stage]
            peers = () if member is leader else (addresses[leader],)
            senders = [m.name for m in before + (followers if member is leader else [])]
            return Wiring(
                member.name, (controller, *senders), tuple(receivers), back, peers, patience_s
            )

        unheard = await crew.call("linking", lambda m: m.actor.connect.remote(wiring(m), timeout_s))
        # A link is blamed on the later of its stages, so that a partition costs only one of them.
        stage_of = {member.name: member.stage for member in addresses}
        blocked = [
            (
                f"from {sender} to {member.name}, which listens on {addresses[member]}",
                max(member.stage, stage_of.get(sender, 0)),
            )
            for member, senders in unheard.items()
            for sender in senders
        ]
        if not await _greeted(inbox, timeout_s):
            route = f"from {reporter.name} to {controller}, which listens on {inbox.address}"
            blocked.append((route, reporter.stage))
        if blocked:
            raise PipelineFailure(
                f"a link is blocked: nothing arrived in {timeout_s:g} s "
                f"{'; nor '.join(route for route, _ in blocked)}. Allow TCP between these hosts.",
                [stage for _, stage in blocked],
            )
        names = {address: member.name for member, address in addresses.items()}
        by_stage = [{addresses[m]: links[addresses[m]] for m in stage} for stage in stages]
        yield Channel(by_stage, inbox, names | {inbox.address: controller}, shelves)


async def _greeted(inbox: AsyncInbox, timeout_s: float) -> bool:
    try:
        message, _ = await asyncio.wait_for(inbox.receive(), timeout_s)
    except TimeoutError:
        return False
    return isinstance(message, Hello)

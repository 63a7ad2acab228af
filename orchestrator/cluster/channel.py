"""The controller's end of a pipeline's links, and how they are all opened."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

import ray

from orchestrator.cluster.worker_group import PipelineFailure, WorkerGroup, WorkerHandle
from orchestrator.config.settings import Settings
from workers.loading.adapters import Adapter, Factors
from workers.messages.startup import StagePlan, Wiring
from workers.messages.steps import Hello, LoadLoRA, Step, StepResult, TensorHeader
from workers.runtime.links import AsyncInbox, Link, encode


class LoraCacheIndex:
    def __init__(self, plans: Sequence[StagePlan], count: int) -> None:
        self._plans, self._count = plans, count
        self._entry_of: OrderedDict[str, int] = OrderedDict()  # Least recently used first.

    def fill(self, slot: int, adapter: Adapter) -> list[tuple[LoadLoRA, Factors]]:
        """For each stage, the message that puts the adapter in that slot, with its tensors."""
        if (entry := self._entry_of.get(adapter.digest)) is not None:
            self._entry_of.move_to_end(adapter.digest)
            return [(LoadLoRA(slot, entry), {})] * len(self._plans)
        entry = len(self._entry_of)
        if entry == self._count:
            _, entry = self._entry_of.popitem(last=False)
        self._entry_of[adapter.digest] = entry
        parts = (adapter.part(plan.layout.config, plan.layers) for plan in self._plans)
        return [(LoadLoRA(slot, entry, TensorHeader.of(part)), part) for part in parts]


CONTROLLER = "the controller"


class Channel:
    """Sends steps to every host, and takes results from the first host of the last stage."""

    def __init__(
        self,
        stages: Sequence[Mapping[str, Link]],
        inbox: AsyncInbox,
        names: Mapping[str, str],
        lora_cache: LoraCacheIndex,
    ) -> None:
        self._links = {address: link for stage in stages for address, link in stage.items()}
        self._stages, self._inbox, self._lora_cache = stages, inbox, lora_cache
        self.names = names  # Who listens at each address.
        self.sent = 0
        self.received = 0

    def send(self, step: Step) -> None:
        *earlier, last = self._stages
        if earlier:
            chunks = [chunk.for_earlier_stages() for chunk in step.chunks]
            message = encode(Step(step.number, chunks, step.oldest))
            for link in (link for stage in earlier for link in stage.values()):
                link.send_encoded(message)
        message = encode(step)
        for link in last.values():
            link.send_encoded(message)
        self.sent += 1

    def fill(self, slot: int, adapter: Adapter) -> None:
        for stage, message in zip(self._stages, self._lora_cache.fill(slot, adapter), strict=True):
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
    stages: Sequence[Sequence[WorkerHandle]],
    group: WorkerGroup,
    settings: Settings,
    lora_cache: LoraCacheIndex,
) -> AsyncIterator[Channel]:
    """Opens every link under a new epoch, and fails with both ends of each that stays silent."""
    epoch, host = secrets.token_bytes(16), ray.util.get_node_ip_address()
    controller, reporter = f"{CONTROLLER} ({host})", stages[-1][0]
    timeout_s, patience_s = settings.link_timeout, settings.link_silence_timeout
    with ExitStack() as stack:
        inbox = stack.enter_context(closing(AsyncInbox(host, epoch)))
        addresses: dict[WorkerHandle, str] = await group.call(
            "listening", lambda m: m.actor.listen.remote(m.host.address, epoch)
        )
        links = {
            address: stack.enter_context(closing(Link(address, epoch, controller, patience_s)))
            for address in addresses.values()
        }

        def wiring(worker: WorkerHandle) -> Wiring:
            # A stage's hosts all hold the same activations, so each feeds its counterpart.
            line = [stage[worker.rank] for stage in stages]
            # The line is a ring, in which the last stage's tokens go back to the first.
            before = [line[worker.stage - 1]] if len(line) > 1 else []
            after = line[worker.stage + 1 :][:1]
            receivers = [inbox.address] if worker is reporter else [addresses[m] for m in after]
            back = (addresses[line[0]],) if before and not after else ()
            leader, *followers = stages[worker.stage]
            peers = () if worker is leader else (addresses[leader],)
            senders = [m.name for m in before + (followers if worker is leader else [])]
            return Wiring(
                worker.name, (controller, *senders), tuple(receivers), back, peers, patience_s
            )

        unheard = await group.call(
            "linking", lambda m: m.actor.connect.remote(wiring(m), timeout_s)
        )
        # A link is blamed on the later of its stages, so that a partition costs only one of them.
        stage_of = {worker.name: worker.stage for worker in addresses}
        blocked = [
            (
                f"from {sender} to {worker.name}, which listens on {addresses[worker]}",
                max(worker.stage, stage_of.get(sender, 0)),
            )
            for worker, senders in unheard.items()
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
        names = {address: worker.name for worker, address in addresses.items()}
        by_stage = [{addresses[m]: links[addresses[m]] for m in stage} for stage in stages]
        yield Channel(by_stage, inbox, names | {inbox.address: controller}, lora_cache)


async def _greeted(inbox: AsyncInbox, timeout_s: float) -> bool:
    try:
        message, _ = await asyncio.wait_for(inbox.receive(), timeout_s)
    except TimeoutError:
        return False
    return isinstance(message, Hello)

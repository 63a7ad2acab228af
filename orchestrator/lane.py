"""Drives one formation of a pipeline: schedule, run, record."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

from orchestrator.scheduling.request import Request, Update
from orchestrator.scheduling.scheduler import Scheduler
from workers.errors import ServingError
from workers.loading.adapters import Adapter
from workers.messages import Sampling, Step, StepResult

# How long the next step waits for grammars' masks. A request whose mask is later sits it out.
_MASK_WAIT_S = 0.004


class StepChannel(Protocol):
    def send(self, step: Step) -> None: ...

    def fill(self, slot: int, adapter: Adapter) -> None:
        """Takes effect with the next step that is sent."""

    async def receive(self) -> StepResult:
        """It has no deadline of its own: whoever runs the lane also watches the workers."""


class Lane:
    """Its scheduler starts empty and ends with it, so no page outlives a failure."""

    def __init__(
        self,
        scheduler: Scheduler,
        channel: StepChannel,
        replica: int,
        diagnose: Callable[[], Awaitable[str]] | None = None,
    ) -> None:
        """`diagnose` may know better than the last stage why a request has failed."""
        self._diagnose = diagnose
        self.scheduler, self._channel, self.replica = scheduler, channel, replica
        self.attached_at = 0.0
        self.tokens_made = 0
        self.retiring = False  # It gets no new requests.
        self._closed = False
        self._held = False  # Or the first mask to be ready would get a step to itself.
        self._dispatch_due = False

    async def probe(self) -> None:
        """Ready means that a token has passed through every link."""
        self.scheduler.add(Request([0], Sampling(), max_tokens=1))
        self._dispatch()
        (update,) = self.scheduler.record(await self._receive())
        if update.error:
            raise ServingError(
                f"the first step failed: {update.error}. The weights may be damaged."
            )

    async def run(self, deliver: Callable[[Update], None]) -> NoReturn:
        while True:
            result = await self._receive()
            if self._closed:
                continue
            updates = self.scheduler.record(result)
            masks = [
                asyncio.ensure_future(
                    update.request.guide.advance(update.token_ids, update.guesses)
                )
                for update in updates
                if update.request.guide is not None and not update.request.finished
            ]
            if not masks:
                self._dispatch()  # The workers get going before any text is made.
            self.tokens_made += len(updates)
            for update in updates:
                deliver(update)
            if masks:
                self._held = True
                await asyncio.wait(masks, timeout=_MASK_WAIT_S)
                self._held = False
                self._dispatch()
            await asyncio.sleep(0)  # If the next result is there already, `receive` does not yield.

    def add(self, request: Request) -> None:
        if request.guide is not None:
            request.guide.on_ready = self._dispatch_soon
        self.scheduler.add(request)
        self._dispatch_soon()

    def cancel(self, request: Request) -> None:
        self.scheduler.cancel(request)
        self._dispatch_soon()

    def close(self) -> None:
        self._closed = True

    async def _receive(self) -> StepResult:
        result = await self._channel.receive()
        if self._diagnose and (failed := [each for each in result.outcomes if each.error]):
            cause = await self._diagnose()
            for outcome in failed:
                outcome.error = cause or outcome.error
        return result

    def _dispatch_soon(self) -> None:
        """Requests that arrive together get to share a step."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while not (self._closed or self._held) and (step := self.scheduler.schedule()):
            for slot, adapter in self.scheduler.adapters.take_fills().items():
                self._channel.fill(slot, adapter)
            self._channel.send(step)

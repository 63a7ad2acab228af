"""Drives the pipeline: schedule, run, record."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, Protocol

from orchestrator.scheduling.request import Request, Update
from orchestrator.scheduling.scheduler import Scheduler
from workers.errors import ServingError
from workers.messages import Step, StepResult


class StepChannel(Protocol):
    def send(self, step: Step) -> None: ...

    async def receive(self) -> StepResult: ...


class EngineStopped(Exception):
    """No more tokens will come. The message says why."""


class Updates:
    """One request's updates that its reader has not taken yet."""

    def __init__(self) -> None:
        self._unread: list[Update] = []
        self._stopped: str | None = None
        self._changed = asyncio.Event()

    def put(self, update: Update) -> None:
        self._unread.append(update)
        self._changed.set()

    def stop(self, reason: str) -> None:
        self._stopped = reason
        self._changed.set()

    async def take(self) -> list[Update]:
        """All that has arrived, so that a slow reader catches up in one go."""
        while not self._unread:
            if self._stopped is not None:
                raise EngineStopped(self._stopped)
            self._changed.clear()
            await self._changed.wait()
        unread, self._unread = self._unread, []
        return unread


class Engine:
    def __init__(self, scheduler: Scheduler, channel: StepChannel, step_timeout_s: float) -> None:
        self.scheduler = scheduler
        self._channel, self._step_timeout_s = channel, step_timeout_s
        self._readers: dict[Request, Updates] = {}
        self._stopped: str | None = None
        self._busy = asyncio.Event()
        self._dispatch_due = False

    @contextmanager
    def submit(self, request: Request) -> Iterator[Updates]:
        """Runs the request for as long as the block lasts. Leaving it early cancels the work."""
        if self._stopped is not None:
            raise EngineStopped(self._stopped)
        updates = self._readers[request] = Updates()
        self.scheduler.add(request)
        self._dispatch_soon()
        try:
            yield updates
        finally:
            del self._readers[request]
            self.scheduler.cancel(request)
            self._dispatch_soon()

    async def run(self) -> NoReturn:
        while True:
            while not self.scheduler.num_in_flight:
                self._busy.clear()
                await self._busy.wait()
            try:
                async with asyncio.timeout(self._step_timeout_s):
                    result = await self._channel.receive()
            except TimeoutError:
                raise ServingError(
                    f"the pipeline returned nothing for {self._step_timeout_s:g} s "
                    "(--step-timeout): a worker is frozen, or a link is cut"
                ) from None
            updates = self.scheduler.record(result)
            self._dispatch()  # The workers get going before any text is made.
            for update in updates:
                self._readers[update.request].put(update)

    def stop(self, reason: str) -> None:
        """Fails the open requests, and all that come later."""
        self._stopped = self._stopped or reason
        for updates in self._readers.values():
            updates.stop(self._stopped)

    def _dispatch_soon(self) -> None:
        """Requests that arrive together get to share a step."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._stopped is None and (step := self.scheduler.schedule()):
            self._channel.send(step)
            self._busy.set()

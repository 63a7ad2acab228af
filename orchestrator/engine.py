"""Holds every open request, and keeps each on some replica that works."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.lane import Lane
from orchestrator.scheduling.request import STRIKES_TO_FAIL, Request, Update
from orchestrator.waking import Waker

# In routing, each request that a replica already has weighs as much as this many tokens to prefill.
_LOAD_TOKENS = 64
# A request whose reader is this many steps behind gives up its place until the reader catches up.
_MOST_UNREAD = 256
# A suspect's last trial waits until the pipeline has lasted this long without it. Otherwise hosts
# that fail soon after each recovery would condemn whichever request is replayed first.
_PROOF_S = 3.0


class EngineStopped(Exception):
    """No more tokens will come. The message says why."""


class QueueFull(Exception):
    pass


class Ticket:
    """A reader's hold on a request. The request is made anew each time that it moves."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.lane: Lane | None = None
        self.paused = False
        self.ended = False  # Its last update has come.
        self.unread: list[Update] = []
        self.changed = asyncio.Event()


class Engine:
    def __init__(self, max_queued: int) -> None:
        self.lanes: list[Lane] = []
        self._max_queued = max_queued
        self._tickets: dict[Request, Ticket] = {}
        self._parked: dict[Ticket, None] = {}  # Waiting for a lane.
        self._waker = Waker()
        self._past_preemptions = 0
        self._stopped: str | None = None
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def open_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes if not lane.retiring]

    @property
    def open_requests(self) -> list[Request]:
        return [request for request in self._tickets if not request.finished]

    @property
    def num_waiting(self) -> int:
        return len(self._parked) + sum(lane.scheduler.num_waiting for lane in self.lanes)

    @property
    def preemptions(self) -> int:
        return self._past_preemptions + sum(lane.scheduler.preemptions for lane in self.lanes)

    # Readers

    @contextmanager
    def submit(self, request: Request) -> Iterator[Ticket]:
        """Runs the request for as long as the block lasts. Leaving it early cancels the work."""
        if self._stopped is not None:
            raise EngineStopped(self._stopped)
        if self.num_waiting >= self._max_queued:
            raise QueueFull(f"{self._max_queued} requests are waiting (--max-queued-requests)")
        ticket = self._tickets[request] = Ticket(request)
        self._idle.clear()
        self._route(ticket)
        try:
            yield ticket
        finally:
            self.withdraw(ticket)
            del self._tickets[ticket.request]
            if not self._tickets:
                self._idle.set()

    async def take(self, ticket: Ticket) -> list[Update]:
        """All that has arrived, so that a slow reader catches up in one go."""
        if ticket.unread:  # One that is behind waits for its turn too.
            ticket.changed.clear()
            self._waker.wake(ticket.changed)
            await ticket.changed.wait()
        while not ticket.unread:
            if self._stopped is not None:
                raise EngineStopped(self._stopped)
            if ticket.paused:
                ticket.paused = False
                self._move(ticket)
            ticket.changed.clear()
            await ticket.changed.wait()
        unread, ticket.unread = ticket.unread, []
        return unread

    async def drained(self) -> None:
        await self._idle.wait()

    def stop(self, reason: str) -> None:
        """Fails the open requests, and all that come later."""
        self._stopped = self._stopped or reason
        for lane in self.lanes:
            lane.close()
        for ticket in self._tickets.values():
            ticket.changed.set()

    # Replicas

    def attach(self, lane: Lane) -> None:
        self.lanes = sorted([*self.lanes, lane], key=lambda each: each.replica)
        lane.attached_at = time.monotonic()
        self._unpark()

    def detach(self, lane: Lane, crash: str | None) -> bool:
        """Moves a broken lane's requests. True if one of them is found to be what breaks lanes.

        `crash` is the cause, if it is of a kind that a request could bring about.
        """
        found_culprit = False
        for ticket in self._remove(lane):
            request = ticket.request
            if request.finished:
                continue
            request.strikes += bool(crash and request.steps_in_flight)
            if request.strikes >= STRIKES_TO_FAIL:
                request.finished = found_culprit = True
                error = (
                    f"the pipeline broke each time that it ran this request, last alone: {crash}"
                )
                self.deliver(Update(request, [], [], error=error))
            else:
                self._move(ticket)
        return found_culprit

    def abandon(self, lane: Lane, cause: str) -> None:
        """Fails the requests of a lane whose own code has raised.

        They cannot move, because a request may have gained tokens that its reader never got.
        """
        for ticket in self._remove(lane):
            self.deliver(Update(ticket.request, [], [], error=cause))

    def _remove(self, lane: Lane) -> list[Ticket]:
        """Returns the tickets that were on it."""
        self.lanes.remove(lane)
        lane.close()
        self._past_preemptions += lane.scheduler.preemptions
        tickets = [ticket for ticket in self._tickets.values() if ticket.lane is lane]
        for ticket in tickets:
            ticket.lane = None
        return tickets

    def deliver(self, update: Update) -> None:
        """An error may come late: after the request has moved or ended, or its reader has left."""
        ticket = self._tickets.get(update.request) or self._find_moved(update.request)
        if ticket is None or ticket.ended:
            return
        ticket.ended = bool(update.error or update.finish_reason)
        ticket.unread.append(update)
        self._waker.wake(ticket.changed)
        if update.error:
            self.withdraw(ticket)
        elif len(ticket.unread) >= _MOST_UNREAD and not update.request.finished:
            self.withdraw(ticket)
            ticket.paused = True

    def _find_moved(self, request: Request) -> Ticket | None:
        """Each time that a request is made anew, it keeps its rank, which no other has."""
        return next((t for t in self._tickets.values() if t.request.rank == request.rank), None)

    def _move(self, ticket: Ticket) -> None:
        del self._tickets[ticket.request]
        ticket.request = ticket.request.anew()
        self._tickets[ticket.request] = ticket
        self._route(ticket)

    def _route(self, ticket: Ticket) -> None:
        def cost(lane: Lane) -> int:
            scheduler = lane.scheduler
            load = _LOAD_TOKENS * (scheduler.num_running + scheduler.num_waiting)
            return load - scheduler.num_cached_tokens(ticket.request)

        if not (lanes := self.open_lanes):
            self._parked[ticket] = None
            return
        lane = min(lanes, key=cost) if len(lanes) > 1 else lanes[0]
        unproven_s = lane.attached_at + _PROOF_S - time.monotonic()
        if ticket.request.strikes == STRIKES_TO_FAIL - 1 and unproven_s > 0:
            self._parked[ticket] = None
            asyncio.get_running_loop().call_later(unproven_s, self._unpark)
            return
        ticket.lane = lane
        lane.add(ticket.request)

    def _unpark(self) -> None:
        parked, self._parked = self._parked, {}
        for ticket in parked:
            self._route(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        """Stops work on the request, and gives its pages back."""
        self._parked.pop(ticket, None)
        if ticket.lane is not None:
            ticket.lane.cancel(ticket.request)
            ticket.lane = None

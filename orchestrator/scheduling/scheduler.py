"""Builds each step's batch, and records its result."""

import bisect
import heapq
import time
from collections import deque
from typing import NamedTuple

from orchestrator.scheduling.pages import PageAllocator
from orchestrator.scheduling.request import STRIKES_TO_ISOLATE, Request, Update
from workers.errors import ServingError
from workers.messages import Outcome, Step, StepLimits, StepResult
from workers.specs.layout import ceil_div


class _InFlight(NamedTuple):
    step: Step
    requests: list[Request]  # One for each chunk.


class Scheduler:
    """Continuous batching, with several steps in the pipeline at once.

    A request is admitted with pages for all the tokens it has, and takes more as it decodes. If
    there are none, the worst-ranked request gives its pages back and waits to be computed again.
    A request keeps its pages until its last step in flight has retired.
    """

    def __init__(self, limits: StepLimits, steps_in_flight: int, prefix_caching: bool) -> None:
        self.pages = PageAllocator(limits.num_pages)
        self.preemptions = 0
        self._limits, self._depth, self._prefix_caching = limits, steps_in_flight, prefix_caching
        self._queue: list[Request] = []  # A heap. It may still hold cancelled requests.
        self._waiting: set[Request] = set()
        self._running: list[Request] = []  # By rank.
        self._leaving: set[Request] = set()  # No longer running, but still in a step.
        self._in_flight: deque[_InFlight] = deque()
        self._next_step = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting) + sum(not request.finished for request in self._leaving)

    @property
    def num_in_flight(self) -> int:
        return len(self._in_flight)

    def add(self, request: Request) -> None:
        """Its prompt must not be empty, and with its output must fit `max_model_len`."""
        self._waiting.add(request)
        heapq.heappush(self._queue, request)

    def cancel(self, request: Request) -> None:
        if request.finished:
            return
        request.finished = True
        if request in self._waiting:
            self._waiting.remove(request)
            if len(self._queue) > 2 * len(self._waiting):
                self._queue = sorted(self._waiting)
        elif request not in self._leaving:
            self._stop_running(request)

    def num_cached_tokens(self, request: Request) -> int:
        """How much of a request would come from the prefix cache here."""
        return len(self._cached_prefix(request)) * self._limits.page_size

    def schedule(self) -> Step | None:
        """The next step, or None if the pipeline is full or nothing can run now."""
        if len(self._in_flight) >= self._depth:
            return None
        if self._grow_running():
            self._admit_waiting()
        picks = self._pick()
        if not picks:
            return None
        step = Step(self._next_step, [request.take_chunk(count) for request, count in picks])
        self._next_step += 1
        self._in_flight.append(_InFlight(step, [request for request, _ in picks]))
        return step

    def record(self, result: StepResult) -> list[Update]:
        """Retires the oldest step in flight."""
        step, requests = self._in_flight.popleft()
        if result.number != step.number:
            raise ServingError(f"the result of step {step.number} was lost on its way back")
        updates = []
        for request, chunk, outcome in zip(requests, step.chunks, result.outcomes, strict=True):
            request.steps_in_flight -= 1
            request.scores += outcome.scores
            if outcome.error is None:
                self._publish(request, chunk.start + len(chunk.token_ids))
            if not request.finished and (outcome.token_ids or outcome.error):
                updates.append(self._advance(request, outcome))
            if request in self._leaving and not request.steps_in_flight:
                self._leaving.remove(request)
                self._release(request)
        return updates

    # Who holds pages

    def _grow_running(self) -> bool:
        """Gives a page to each request that has filled its last. False if one has to wait."""
        page_size = self._limits.page_size
        # The loop sees requests go from the end of the list as they are preempted.
        for request in self._running:
            while len(request.token_ids) > len(request.pages) * page_size:
                if (pages := self.pages.acquire((), 1)) is not None:
                    request.pages.extend(pages)
                elif not self._preempt_behind(request):
                    return False
        return True

    def _admit_waiting(self) -> None:
        while self._queue:
            request = self._queue[0]
            if request.finished:
                heapq.heappop(self._queue)
            elif self._backlog_before(request) >= self._limits.max_num_batched_tokens:
                return  # It could not run yet, and by waiting it may find its prefix cached.
            elif len(self._running) < self._limits.max_num_seqs and self._take_pages(request):
                heapq.heappop(self._queue)
                self._waiting.remove(request)
                bisect.insort(self._running, request)
            elif not (self._fits_beside_betters(request) and self._preempt_behind(request)):
                return

    def _fits_beside_betters(self, request: Request) -> bool:
        """Whether preempting every request that it outranks would make room for it."""
        ahead = self._running_before(request)
        if len(ahead) == len(self._running):
            return False
        held = set(self._cached_prefix(request))
        fresh = ceil_div(len(request.token_ids), self._limits.page_size) - len(held)
        return len(held.union(*(other.pages for other in ahead))) + fresh <= self.pages.total

    def _running_before(self, request: Request) -> list[Request]:
        return self._running[: bisect.bisect(self._running, request)]

    def _backlog_before(self, request: Request) -> int:
        return sum(other.num_unscheduled for other in self._running_before(request))

    def _cached_prefix(self, request: Request) -> list[int]:
        page_size = self._limits.page_size
        reusable = request.first_logit_row // page_size if self._prefix_caching else 0
        return self.pages.lookup(request.page_key(n, page_size) for n in range(reusable))

    def _take_pages(self, request: Request) -> bool:
        page_size, length = self._limits.page_size, len(request.token_ids)
        shared = self._cached_prefix(request)
        pages = self.pages.acquire(shared, ceil_div(length, page_size) - len(shared))
        if pages is None:
            return False
        request.pages.extend(pages)
        request.num_published, request.num_scheduled = len(shared), len(shared) * page_size
        request.admitted_at = request.admitted_at or time.monotonic()
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_scheduled
        return True

    def _preempt_behind(self, request: Request) -> bool:
        """Preempts the worst request ranked after this one. False if there is cause to wait."""
        if self._leaving or not self._running or not request < self._running[-1]:
            return False
        self.preemptions += 1
        self._stop_running(self._running[-1])
        return True

    def _stop_running(self, request: Request) -> None:
        del self._running[bisect.bisect_left(self._running, request)]
        if request.steps_in_flight:
            self._leaving.add(request)
        else:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.pages.release(request.pages)
        del request.pages[:]
        request.num_scheduled = 0
        if not request.finished:
            self.add(request)

    def _publish(self, request: Request, num_computed: int) -> None:
        page_size = self._limits.page_size
        while (
            self._prefix_caching and (number := request.num_published) < num_computed // page_size
        ):
            self.pages.publish(request.pages[number], request.page_key(number, page_size))
            request.num_published += 1

    # What runs

    def _pick(self) -> list[tuple[Request, int]]:
        """Requests and their token counts. Decodes come first, so no prompt stalls a stream."""
        page_size = self._limits.page_size
        decodes, prefills = [], []
        for request in self._may_run():
            count = min(len(request.token_ids), len(request.pages) * page_size)
            if request.guide is not None and request.guide.mask is None:
                count = min(count, len(request.token_ids) - 1)  # It cannot be sampled for yet.
            count -= request.num_scheduled
            if count > 1:
                prefills.append((request, count))
            elif count == 1:
                decodes.append((request, 1))
        # A decode has one step in flight at most, so they are spread to give every stage work.
        picks = decodes[: ceil_div(len(self._running) - len(prefills), self._depth)]
        budget = self._limits.max_num_batched_tokens - len(picks)
        # Each request has one of the step's rows of logits. Those being scored share the rest.
        spare_rows = self._limits.max_num_seqs - len(picks) - len(prefills)
        for request, count in prefills:
            if budget == 0:
                break
            count = min(count, budget)
            if request.is_scoring:
                for_one_row = max(request.first_logit_row - request.num_scheduled, 0) + 1
                count = min(count, for_one_row + spare_rows)
                spare_rows -= max(count - for_one_row, 0)
            picks.append((request, count))
            budget -= count
        return picks

    def _may_run(self) -> list[Request]:
        """All that are running; but one suspected of breaking the pipeline has it to itself."""
        page_size = self._limits.page_size
        # One that has no page for its next token cannot run, and must not hold the others up.
        suspects = [
            request
            for request in self._running
            if request.strikes >= STRIKES_TO_ISOLATE
            and len(request.token_ids) <= len(request.pages) * page_size
        ]
        if not suspects:
            return self._running
        suspect = max(suspects, key=lambda request: request.strikes)
        return [suspect] if all(flight.requests == [suspect] for flight in self._in_flight) else []

    def _advance(self, request: Request, outcome: Outcome) -> Update:
        update = Update(request, [], [], error=outcome.error)
        for token in outcome.token_ids:
            update.token_ids.append(token)
            if reason := request.append(token):
                update.finish_reason = reason
                break
        update.logprobs = outcome.logprobs[: len(update.token_ids)]
        if update.finish_reason or update.error:
            self.cancel(request)
        return update

"""The requests that wait to be admitted, by rank."""

import heapq
from collections.abc import Callable, Iterator

from orchestrator.scheduling.adapter_slots import AdapterSlots
from orchestrator.scheduling.request import Request


class Queue:
    """Requests that wait for an adapter's slot are set aside, so that others can pass them."""

    def __init__(self) -> None:
        self._waiting: set[Request] = set()
        self._heap: list[Request] = []  # It may still hold requests that were removed.
        self._aside: list[Request] = []
        self._blocked: Request | None = None  # The best of those, for whom a slot is being freed.

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, request: Request) -> bool:
        return request in self._waiting

    def add(self, request: Request) -> None:
        self._waiting.add(request)
        heapq.heappush(self._heap, request)

    def remove(self, request: Request) -> None:
        self._waiting.remove(request)
        if self._heap and self._heap[0] is request:
            heapq.heappop(self._heap)
        if request is self._blocked or len(self._heap) + len(self._aside) > 2 * len(self._waiting):
            self._gather()

    def candidates(
        self, slots: AdapterSlots, make_way: Callable[[Request], str]
    ) -> Iterator[Request]:
        """The best that needs no wait for a slot, again and again until it is removed.

        `make_way` names the adapter that is to give up its slot for a request.
        """
        going = None
        while True:
            if self._blocked is not None and going is None:
                going = None if slots.has_room(self._blocked.adapter) else make_way(self._blocked)
            if self._blocked is not None and slots.has_room(self._blocked.adapter):
                self._gather()
                going = None
            while self._heap and self._heap[0] not in self._waiting:
                heapq.heappop(self._heap)
            if not self._heap:
                return
            request = self._heap[0]
            is_best = self._blocked is None or request < self._blocked
            if not slots.has_room(request.adapter):
                self._aside.append(heapq.heappop(self._heap))
                if is_best:
                    self._blocked, going = request, None
            elif not is_best and request.adapter is not None and request.adapter.digest == going:
                self._aside.append(heapq.heappop(self._heap))
            else:
                yield request

    def _gather(self) -> None:
        self._heap, self._aside, self._blocked = sorted(self._waiting), [], None

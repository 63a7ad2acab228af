"""The queue of waiting requests, and the LoRA slots for which some of them wait."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence

from orchestrator.scheduling.request import Request
from workers.loading.adapters import Adapter


class AdapterSlots:
    """Which adapter is in which slot. A request holds its slot for as long as it holds pages."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._users: Counter[str] = Counter()
        self._fills: dict[int, Adapter] = {}

    def has_room(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.digest in self._users or len(self._users) < self._count

    def acquire(self, adapter: Adapter) -> int:
        if (slot := self._slot_of.get(adapter.digest)) is None:
            slot = len(self._slot_of)
            if slot == self._count:
                slot = self._slot_of.pop(next(d for d in self._slot_of if d not in self._users))
            self._slot_of[adapter.digest], self._fills[slot] = slot, adapter
        self._users[adapter.digest] += 1
        return slot

    def release(self, adapter: Adapter) -> None:
        self._slot_of.move_to_end(adapter.digest)
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest]

    def take_fills(self) -> dict[int, Adapter]:
        """What the workers must put in which slot, before the next step."""
        fills, self._fills = self._fills, {}
        return fills

    def make_way(self, request: Request, running: Sequence[Request]) -> tuple[str, list[Request]]:
        """For a request that finds no slot: the adapter that is to go, and whom to preempt.

        That adapter gets no new requests, so that its slot comes free. Only requests of a lower
        priority are stopped in mid-stream for it.
        """
        users: dict[str, list[Request]] = {digest: [] for digest in self._users}
        for other in running:
            if other.adapter is not None:
                users[other.adapter.digest].append(other)

        def has_to_finish(digest: str) -> bool:
            return any(other.priority <= request.priority for other in users[digest])

        going = min(users, key=lambda digest: (has_to_finish(digest), len(users[digest])))
        return going, [] if has_to_finish(going) else users[going]


class Queue:
    """The waiting requests, by rank. Those that need an adapter's slot let others pass."""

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

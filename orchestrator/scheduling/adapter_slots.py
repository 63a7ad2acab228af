"""The devices' slots for LoRA adapters."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from orchestrator.scheduling.request import Request
from workers.loading.adapters import Adapter


class AdapterSlots:
    """A request holds its adapter's slot for as long as it holds pages."""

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

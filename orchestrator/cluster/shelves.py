"""Knows which adapters a formation's hosts have in their memory, so that each is sent once."""

from collections import OrderedDict
from collections.abc import Sequence

from workers.loading.adapters import Adapter, Factors
from workers.messages import Fill, StagePlan, TensorHeader


class Shelves:
    def __init__(self, plans: Sequence[StagePlan], count: int) -> None:
        self._plans, self._count = plans, count
        self._shelf_of: OrderedDict[str, int] = OrderedDict()  # Least recently used first.

    def fill(self, slot: int, adapter: Adapter) -> list[tuple[Fill, Factors]]:
        """For each stage, the message that puts the adapter in that slot, with its tensors."""
        if (shelf := self._shelf_of.get(adapter.digest)) is not None:
            self._shelf_of.move_to_end(adapter.digest)
            return [(Fill(slot, shelf), {})] * len(self._plans)
        shelf = len(self._shelf_of)
        if shelf == self._count:
            _, shelf = self._shelf_of.popitem(last=False)
        self._shelf_of[adapter.digest] = shelf
        parts = (adapter.part(plan.layout.config, plan.layers) for plan in self._plans)
        return [(Fill(slot, shelf, TensorHeader.of(part)), part) for part in parts]

"""The adapters that a host keeps in its own memory, cut for its devices and ready for a slot."""

import jax
from jax.sharding import Mesh

from workers.loading import placement
from workers.loading.adapter_shards import Shard, cut_adapter
from workers.loading.adapters import Factors
from workers.messages import Fill, StagePlan
from workers.specs.adapter_sites import one_adapter


class AdapterShelves:
    """The controller says what goes where, so hosts never ask for anything."""

    def __init__(self, plan: StagePlan, mesh: Mesh) -> None:
        self._plan, self._mesh, self._devices = plan, mesh, placement.local_devices(mesh)
        self._shelves: dict[int, list[Shard]] = {}

    def take(self, fill: Fill, factors: Factors) -> list[Shard]:
        """What is to go into the slot, for each of this host's devices."""
        if fill.tensors is not None:
            plan, rank = self._plan, self._plan.limits.adapter_rank
            self._shelves[fill.shelf] = [
                cut_adapter(plan.layout, plan.layers, rank, factors, n) for n in self._devices
            ]
        return self._shelves[fill.shelf]

    def place(self, shards: list[Shard]) -> dict[str, jax.Array]:
        plan, pairs = self._plan, list(zip(shards, self._devices.values(), strict=True))
        return {
            key: placement.join(
                array, self._mesh, [jax.device_put(shard[key], device) for shard, device in pairs]
            )
            for key, array in one_adapter(
                plan.layout, plan.layers, plan.limits.adapter_rank
            ).items()
        }

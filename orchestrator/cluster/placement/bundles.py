"""Hands out the bundles of a placement group that the caller made, and that stays the caller's."""

import asyncio
from collections.abc import Collection

from orchestrator.cluster.given_group import find_group
from orchestrator.cluster.nodes import bundle_nodes, placed_nodes
from orchestrator.cluster.placement.pool import HostPool, Reservation
from orchestrator.cluster.ray_internals import draining_nodes
from orchestrator.cluster.slices import Slice, find_slices
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware
from workers.errors import LayoutError

_LOOK_S = 0.25


class BundlePool(HostPool):
    """Ranks follow the bundles' order, or on TPUs the worker ids. Ray moves a lost bundle."""

    def __init__(self, layout: Settings, hardware: Hardware) -> None:
        super().__init__(layout, hardware)
        assert layout.placement_group is not None
        self._group, self._resource = find_group(layout.placement_group), hardware.platform.upper()
        self._amount = 1 if hardware.platform == "cpu" else layout.host_devices
        if hardware.tpu is not None:
            self._amount = hardware.tpu.chips_per_host
        self._bundles = {
            index: bundle[self._resource] if hardware.tpu else self._amount
            for index, bundle in enumerate(self._group.bundle_specs)
            if bundle.get(self._resource, 0) >= self._amount
        }
        if len(self._bundles) < layout.num_hosts:
            raise LayoutError(
                f"the layout needs {layout.num_hosts} bundles with {self._amount} {self._resource} "
                f"each, but the placement group {layout.placement_group} has {len(self._bundles)}"
            )

    async def _take(self, most: int, doubtful: Collection[str]) -> list[Reservation]:
        while True:
            held, draining = {host.bundle for host in self._held}, draining_nodes()
            hosts = [h for h in self._hosts() if h.bundle not in held and h.node_id not in draining]
            blocks = [[host] for host in hosts]
            if self._hardware.tpu is not None:
                by_node = {host.node_id: host for host in hosts}
                sound = (each for each in self._slices() if not each.fault)
                blocks = [[by_node[n.id] for n in each.nodes if n.id in by_node] for each in sound]
            if blocks := [block for block in blocks if block]:
                return min(blocks, key=lambda b: any(h.node_id in doubtful for h in b))[:most]
            await asyncio.sleep(_LOOK_S)

    def _give_back(self, host: Reservation) -> None:
        pass

    def _describe(self) -> tuple[str, str]:
        there = "Ray has not placed all of its bundles"
        if placed_nodes(self._group):
            slices = "; ".join(map(str, self._slices())) or "no slice of that kind"
            there = f"Its bundles lie on {slices}" if self._hardware.tpu else "A node is draining"
        return f"from the placement group {self._layout.placement_group}", there

    def _hosts(self) -> list[Reservation]:
        nodes = bundle_nodes(self._group)
        return [
            Reservation(self._group, index, {self._resource: amount}, nodes[index])
            for index, amount in self._bundles.items()
            if index in nodes
        ]

    def _slices(self) -> list[Slice]:
        found = find_slices((host.node for host in self._hosts()), draining_nodes())
        return [each for each in found if each.shape == self._hardware.tpu]

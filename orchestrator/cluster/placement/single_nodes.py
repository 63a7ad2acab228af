"""Reserves CPU or GPU hosts. Each has a placement group of its own, to be replaced alone."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress

from ray.util.placement_group import placement_group, remove_placement_group

from orchestrator.cluster.connection import cluster_address
from orchestrator.cluster.nodes import NODE_ID_LABEL, describe_nodes, live_nodes, placed_nodes
from orchestrator.cluster.placement.pool import POLL_S, HostPool, Reservation
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware

logger = logging.getLogger(__name__)

_SPARE_TIMEOUT_S = 2


class NodePool(HostPool):
    """Workers share a node only if each gets GPUs of its own, or on CPU if there is no other."""

    def __init__(self, layout: Settings, hardware: Hardware) -> None:
        super().__init__(layout, hardware)
        on_cpu, nodes = self.platform == "cpu", len(live_nodes())
        self._resource = self.platform.upper()
        self._amount = 1.0 if on_cpu else float(layout.host_devices)
        self._share = not on_cpu or nodes == 1
        if on_cpu and layout.num_hosts > nodes == 1 and cluster_address(layout):
            logger.warning("The cluster has fewer nodes than there are workers, so they share")

    async def _take(self, most: int, doubtful: Collection[str]) -> list[Reservation]:
        return [await self._spare(doubtful) or await self._reserve_one(())]

    def _give_back(self, host: Reservation) -> None:
        remove_placement_group(host.group)

    def _in_order(self, hosts: list[Reservation]) -> list[Reservation]:
        return sorted(hosts, key=lambda host: (host.address, host.node_id))

    def _describe(self) -> tuple[str, str]:
        there = describe_nodes(live_nodes(), self._resource)
        return f"with {self._amount:g} {self._resource} free on each", f"The cluster has {there}"

    def _occupied(self) -> set[str]:
        return set() if self._share else {host.node_id for host in self._held}

    async def _spare(self, doubtful: Collection[str]) -> Reservation | None:
        """Ray takes a while to see that a node is lost, and would stall on it until then."""
        unwanted = self._occupied().union(doubtful)
        if doubtful and any(
            n.id not in unwanted and n.amount(self._resource) for n in live_nodes()
        ):
            with suppress(TimeoutError):
                async with asyncio.timeout(_SPARE_TIMEOUT_S):
                    return await self._reserve_one(doubtful)
        return None

    async def _reserve_one(self, avoided: Collection[str]) -> Reservation:
        bundle = {self._resource: self._amount}
        while True:
            occupied = self._occupied()
            excluded = ",".join(sorted(occupied.union(avoided)))
            selector = [{NODE_ID_LABEL: f"!in({excluded})"}] if excluded else None
            group = placement_group([bundle], bundle_label_selector=selector)
            with ExitStack() as undo:
                undo.callback(remove_placement_group, group)
                # If another replica gives a node up meanwhile, ask again without excluding it.
                while self._occupied() == occupied:
                    if nodes := placed_nodes(group):
                        undo.pop_all()
                        return Reservation(group, 0, bundle, nodes[0])
                    await asyncio.sleep(POLL_S)

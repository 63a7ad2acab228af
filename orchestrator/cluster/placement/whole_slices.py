"""Reserves whole TPU slices with Ray's slice API, and hands out their hosts by worker id."""

import asyncio
import time
from collections.abc import Collection
from contextlib import ExitStack

import ray._private.state
from ray.util.tpu import SlicePlacementGroup

from orchestrator.cluster.eviction import draining_nodes
from orchestrator.cluster.nodes import NODE_ID_LABEL, SLICE_LABEL, live_nodes, placed_nodes
from orchestrator.cluster.placement.pool import POLL_S, HostPool, Reservation
from orchestrator.cluster.slices import UNLABELLED, Slice, find_slices
from orchestrator.planning.hardware import Hardware
from orchestrator.settings import Settings

_LOOK_S = 0.25
# Another job may have got there first, or a node may be lost without Ray knowing it yet.
_ATTEMPT_S = 5


class SlicePool(HostPool):
    """Replicas whose stages are single hosts may share a slice. It is kept while any uses it."""

    def __init__(self, layout: Settings, hardware: Hardware) -> None:
        super().__init__(layout, hardware)
        self._slices: dict[SlicePlacementGroup, list[Reservation]] = {}

    async def _take(self, most: int, doubtful: Collection[str]) -> list[Reservation]:
        passed_over = set(doubtful)
        while True:
            sound = [
                each for each in _slices() if each.shape == self._hardware.tpu and not each.fault
            ]
            sound_nodes = {node.id for each in sound for node in each.nodes}
            for hosts in self._slices.values():
                free = [host for host in hosts if host not in self._held]
                if free and all(host.node_id in sound_nodes for host in hosts):
                    return free[:most]
            if idle := [each for each in sound if _is_idle(each)]:
                best = min(idle, key=lambda each: any(n.id in passed_over for n in each.nodes))
                if hosts := await self._reserve(best):
                    return hosts[:most]
                passed_over.add(best.nodes[0].id)
            await asyncio.sleep(_LOOK_S)

    def _give_back(self, host: Reservation) -> None:
        reserved = next(each for each, hosts in self._slices.items() if host in hosts)
        if not any(other in self._held for other in self._slices[reserved]):
            del self._slices[reserved]
            reserved.shutdown()

    def _describe(self) -> tuple[str, str]:
        ours = {host.node_id for host in self._held}
        listed = []
        for each in _slices():
            taken = not (each.fault or each.nodes[0].id in ours or _is_idle(each))
            listed.append(f"{each}, which is in use" if taken else str(each))
        there = "; ".join(listed[:16]) if listed else f"no slice. {UNLABELLED}"
        return (
            f"on {self._layout.slices} whole {self._hardware.tpu} slice(s)",
            f"The cluster has {there}",
        )

    async def _reserve(self, wanted: Slice) -> list[Reservation]:
        shape, first = wanted.shape, wanted.nodes[0]
        resources = {"TPU": first.amount("TPU")}
        # Told which slice, Ray neither picks a broken one nor blocks.
        selectors = [{NODE_ID_LABEL: node.id} for node in wanted.nodes]
        if shape.hosts > 1:
            selectors = [selector | {SLICE_LABEL: wanted.name} for selector in selectors]
        reserved = SlicePlacementGroup(
            shape.topology,
            shape.generation.ray_name,
            resources_per_bundle=resources | {"CPU": 0},
            chips_per_vm=shape.chips_per_host,
            bundle_label_selector=selectors,
            tpu_resource_per_chip=int(first.amount("TPU")) // shape.chips_per_host,
        )
        group, deadline = reserved.slice_placement_group, time.monotonic() + _ATTEMPT_S
        assert group is not None
        with ExitStack() as undo:
            undo.callback(reserved.shutdown)
            while time.monotonic() < deadline:
                if nodes := placed_nodes(group):
                    undo.pop_all()
                    hosts = [Reservation(group, n, resources, node) for n, node in enumerate(nodes)]
                    self._slices[reserved] = hosts
                    return hosts
                await asyncio.sleep(POLL_S)
        return []


def _slices() -> list[Slice]:
    return find_slices(live_nodes(), draining_nodes())


def _is_idle(candidate: Slice) -> bool:
    free = ray._private.state.available_resources_per_node()  # Ray's own slice API asks this too.
    return all(
        free.get(n.id, n.resources).get("TPU", 0) >= n.amount("TPU") for n in candidate.nodes
    )

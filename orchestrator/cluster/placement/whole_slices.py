"""Reserves whole TPU slices with Ray's slice API, and hands out their hosts by worker id."""

import asyncio
import re
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.tpu import SlicePlacementGroup

from orchestrator.cluster.nodes import NODE_ID_LABEL, SLICE_LABEL, Node, live_nodes, placed_nodes
from orchestrator.cluster.placement.pool import POLL_S, HostPool, Reservation
from orchestrator.cluster.ray_internals import draining_nodes, free_resources
from orchestrator.cluster.slices import UNLABELLED, Slice, find_slices
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware

_LOOK_S = 0.25
# Another job may have got there first, or a node may be lost without Ray knowing it yet.
_ATTEMPT_S = 5


@dataclass(eq=False)
class _Reserved:
    hosts: SlicePlacementGroup
    # Ray's slice API goes by this marker, but takes it only if it may pick the slice itself.
    marker: PlacementGroup | None
    resources: dict[str, float]

    @property
    def group(self) -> PlacementGroup:
        group: PlacementGroup | None = self.hosts.slice_placement_group
        assert group is not None
        return group

    def placed(self) -> list[Reservation]:
        """All or none. A lost host's bundle moves to the node that takes over its worker id."""
        nodes = placed_nodes(self.group) or ()
        return [Reservation(self.group, n, self.resources, node) for n, node in enumerate(nodes)]

    def release(self) -> None:
        self.hosts.shutdown()
        if self.marker is not None:
            remove_placement_group(self.marker)


class SlicePool(HostPool):
    """Replicas whose stages are single hosts may share a slice. It is kept while any uses it."""

    def __init__(self, layout: Settings, hardware: Hardware) -> None:
        super().__init__(layout, hardware)
        self._reserved: list[_Reserved] = []

    async def _take(self, most: int, doubtful: Collection[str]) -> list[Reservation]:
        passed_over = set(doubtful)

        def in_doubt(nodes: Iterable[Node]) -> bool:
            return any(node.id in passed_over for node in nodes)

        while True:
            sound = [
                each for each in _slices() if each.shape == self._hardware.tpu and not each.fault
            ]
            spare = self._spare_hosts({node.id for each in sound for node in each.nodes})
            idle = min(filter(_is_idle, sound), key=lambda each: in_doubt(each.nodes), default=None)
            prefer_idle = idle and not in_doubt(idle.nodes) and in_doubt(h.node for h in spare)
            if spare and not prefer_idle:
                return spare[:most]
            if idle is not None:
                if hosts := await self._reserve(idle):
                    return hosts[:most]
                passed_over.add(idle.nodes[0].id)
            await asyncio.sleep(_LOOK_S)

    def _spare_hosts(self, sound_nodes: Collection[str]) -> list[Reservation]:
        """What other replicas leave of a slice."""
        for reserved in self._reserved:
            taken = {host.bundle for host in self._held if host.group is reserved.group}
            hosts = reserved.placed()
            free = [host for host in hosts if host.bundle not in taken]
            if free and all(host.node_id in sound_nodes for host in hosts):
                return free
        return []

    def _give_back(self, host: Reservation) -> None:
        if not any(other.group is host.group for other in self._held):
            (reserved,) = (each for each in self._reserved if each.group is host.group)
            self._reserved.remove(reserved)
            reserved.release()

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
        selector = {SLICE_LABEL: wanted.name} if shape.hosts > 1 else {NODE_ID_LABEL: first.id}
        hosts = SlicePlacementGroup(
            shape.topology,
            shape.generation.ray_name,
            resources_per_bundle=resources | {"CPU": 0},
            chips_per_vm=shape.chips_per_host,
            bundle_label_selector=[selector] * shape.hosts,
            tpu_resource_per_chip=int(first.amount("TPU")) // shape.chips_per_host,
        )
        marker = _marker(first)
        marking = placement_group([marker], bundle_label_selector=[selector]) if marker else None
        reserved, deadline = _Reserved(hosts, marking, resources), time.monotonic() + _ATTEMPT_S
        with ExitStack() as undo:
            undo.callback(reserved.release)
            while time.monotonic() < deadline:
                if (placed := reserved.placed()) and (marking is None or placed_nodes(marking)):
                    undo.pop_all()
                    self._reserved.append(reserved)
                    return placed
                await asyncio.sleep(POLL_S)
        return []


def _slices() -> list[Slice]:
    return find_slices(live_nodes(), draining_nodes())


def _marker(node: Node) -> dict[str, float]:
    """Worker 0 of a slice has it."""
    return {name: 1 for name in node.resources if re.fullmatch("TPU-.*-head", name)}


def _is_idle(candidate: Slice) -> bool:
    free = free_resources()
    return all(
        free.get(node.id, node.resources).get(name, 0) >= node.amount(name)
        for node in candidate.nodes
        for name in ("TPU", *_marker(node))
    )

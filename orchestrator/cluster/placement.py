"""Reserves hosts. Each has a placement group of its own, so that it can be replaced alone."""

import asyncio
import importlib.util
import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from orchestrator.cluster.connection import cluster_address
from orchestrator.settings import Settings
from workers.errors import LayoutError
from workers.messages import Platform

logger = logging.getLogger(__name__)

_POLL_S = 0.02
_SPARE_TIMEOUT_S = 2


@dataclass(frozen=True, eq=False)
class Reservation:
    group: PlacementGroup
    resources: dict[str, float]
    node_id: str
    address: str
    tpu_slice: str | None


def _choose_platform(settings: Settings) -> Platform:
    if settings.device != "auto":
        return settings.device
    resources = ray.cluster_resources()
    if resources.get("TPU"):
        return "tpu"
    if not resources.get("GPU"):
        return "cpu"
    if cluster_address(settings) is None and importlib.util.find_spec("jax_plugins") is None:
        logger.warning("This machine has a GPU, but without the [cuda] extra the CPU will be used")
        return "cpu"
    return "gpu"


class HostShortage(LayoutError):
    pass


class HostPool:
    """Gives each worker a node.

    Workers share a node only if each gets GPUs of its own, or on CPU if there is no other node.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.platform = settings, _choose_platform(settings)
        self._resource = self.platform.upper()
        self._amount = 1.0 if self.platform == "cpu" else float(settings.host_devices)
        self._share = self.platform == "gpu" or (self.platform == "cpu" and len(_live_nodes()) == 1)
        self._held: list[Reservation] = []
        self._turn = asyncio.Lock()
        if self._share and settings.num_hosts > len(_live_nodes()) and cluster_address(settings):
            logger.warning("The cluster has fewer nodes than there are workers, so they share")

    def workers_at(self, address: str) -> int:
        return sum(host.address == address for host in self._held)

    async def reserve(
        self, count: int, timeout_s: float, doubtful: Collection[str]
    ) -> list[Reservation]:
        """All of them or none, in a stable order. `doubtful` nodes are used only if need be."""
        taken: list[Reservation] = []
        with ExitStack() as undo:
            try:
                # One replica at a time, or each might end up with half of what it needs.
                async with asyncio.timeout(timeout_s), self._turn:
                    while len(taken) < count:
                        taken.append(await self._spare(doubtful) or await self._reserve_one(()))
                        undo.callback(self.release, taken[-1])
            except TimeoutError:
                raise self._shortage(timeout_s) from None
            undo.pop_all()
        return sorted(taken, key=lambda host: (host.address, host.node_id))

    def release(self, host: Reservation) -> None:
        self._held.remove(host)
        remove_placement_group(host.group)

    def _occupied(self) -> set[str]:
        return set() if self._share else {host.node_id for host in self._held}

    async def _spare(self, doubtful: Collection[str]) -> Reservation | None:
        """Ray takes a while to see that a node is lost, and would stall on it until then."""
        unwanted = self._occupied().union(doubtful)
        if doubtful and any(
            node["NodeID"] not in unwanted and node["Resources"].get(self._resource)
            for node in _live_nodes()
        ):
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._reserve_one(doubtful), _SPARE_TIMEOUT_S)
        return None

    async def _reserve_one(self, avoided: Collection[str]) -> Reservation:
        bundle = {self._resource: self._amount}
        while True:
            occupied = self._occupied()
            excluded = ",".join(sorted(occupied.union(avoided)))
            selector = [{"ray.io/node-id": f"!in({excluded})"}] if excluded else None
            group = placement_group([bundle], bundle_label_selector=selector)
            with ExitStack() as undo:
                undo.callback(remove_placement_group, group)
                # If another replica gives a node up meanwhile, ask again without excluding it.
                while self._occupied() == occupied:
                    if node := _node_of(group):
                        undo.pop_all()
                        place = node["NodeID"], node["NodeManagerAddress"]
                        tpu_slice = node["Labels"].get("ray.io/tpu-slice-name")
                        self._held.append(Reservation(group, bundle, *place, tpu_slice))
                        return self._held[-1]
                    await asyncio.sleep(_POLL_S)

    def _shortage(self, timeout_s: float) -> HostShortage:
        settings, nodes, resource = self._settings, _live_nodes(), self._resource
        shape = f"{settings.pipeline_parallel_size} stages of {settings.hosts_per_stage}"
        if settings.data_parallel_size > 1:
            shape = f"{settings.data_parallel_size} replicas of {shape}"
        listed = ", ".join(
            f"{node['NodeManagerAddress']} with {node['Resources'].get(resource, 0):g} {resource}"
            for node in nodes[:16]
        )
        return HostShortage(
            f"not enough hosts: wanted {settings.num_hosts} ({shape}) with {self._amount:g} "
            f"{resource} free on each, but got {len(self._held)} in {timeout_s:g} s. The cluster "
            f"has {len(nodes)} node{'s' * (len(nodes) != 1)}: {listed}{', ...' * (len(nodes) > 16)}"
            ". Add nodes or use fewer, or wait longer with --placement-timeout (at start) or "
            "--recovery-timeout."
        )


def _node_of(group: PlacementGroup) -> dict[str, Any] | None:
    # `group.ready()` would start a worker process just to tell us.
    table = placement_group_table(group)
    if table["state"] != "CREATED":
        return None
    return next((n for n in ray.nodes() if n["NodeID"] == table["bundles_to_node_id"][0]), None)


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]

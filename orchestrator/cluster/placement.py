"""Reserves hosts. Each has a placement group of its own, so that it can be replaced alone."""

import asyncio
import importlib.util
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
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


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    resources: dict[str, float]
    node_id: str
    address: str


def choose_platform(settings: Settings) -> Platform:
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


@asynccontextmanager
async def reserve_hosts(settings: Settings, platform: Platform) -> AsyncIterator[list[Reservation]]:
    """A node for each worker, in a stable order.

    Workers share a node only if each gets GPUs of its own, or on CPU if there is no other node.
    """
    resource = platform.upper()
    bundle = {resource: 1.0 if platform == "cpu" else float(settings.host_devices)}
    share = platform == "gpu" or (platform == "cpu" and len(_live_nodes()) == 1)
    groups: list[PlacementGroup] = []
    node_ids: list[str] = []
    try:
        try:
            async with asyncio.timeout(settings.placement_timeout):
                while len(groups) < settings.num_hosts:
                    elsewhere = {"ray.io/node-id": f"!in({','.join(node_ids)})"}
                    selector = [elsewhere] if node_ids and not share else None
                    groups.append(placement_group([bundle], bundle_label_selector=selector))
                    node_ids.append(await _node_of(groups[-1]))
        except TimeoutError:
            raise _shortage(settings, resource, bundle[resource], len(node_ids)) from None

        if len(set(node_ids)) < len(node_ids) and cluster_address(settings):
            logger.warning("%d workers share %d node(s)", len(node_ids), len(set(node_ids)))
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        hosts = [
            Reservation(group, bundle, node_id, addresses[node_id])
            for group, node_id in zip(groups, node_ids, strict=True)
        ]
        yield sorted(hosts, key=lambda host: (host.address, host.node_id))
    finally:
        for group in groups:
            remove_placement_group(group)


async def _node_of(group: PlacementGroup) -> str:
    # `group.ready()` would start a worker process just to tell us.
    while (table := placement_group_table(group))["state"] != "CREATED":  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    return str(table["bundles_to_node_id"][0])


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _shortage(settings: Settings, resource: str, amount: float, placed: int) -> LayoutError:
    nodes = _live_nodes()
    listed = ", ".join(
        f"{node['NodeManagerAddress']} with {node['Resources'].get(resource, 0):g} {resource}"
        for node in nodes[:16]
    )
    return LayoutError(
        f"not enough hosts: wanted {settings.num_hosts} ({settings.pipeline_parallel_size} stages "
        f"of {settings.hosts_per_stage}) with {amount:g} {resource} free on each, but got {placed} "
        f"in {settings.placement_timeout:g} s. The cluster has {len(nodes)} "
        f"node{'s' * (len(nodes) != 1)}: {listed}{', ...' * (len(nodes) > 16)}. Add nodes, lower "
        "-pp or -tp, or raise --placement-timeout."
    )

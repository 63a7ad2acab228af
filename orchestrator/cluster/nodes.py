"""What Ray knows of the cluster: its nodes, its placement groups, and which nodes are going."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from orchestrator.cluster.ray_internals import draining_nodes
from orchestrator.tasks import in_daemon_thread
from workers.errors import LayoutError, ServingError

NODE_ID_LABEL = "ray.io/node-id"
SLICE_LABEL = "ray.io/tpu-slice-name"

_DRAINING_POLL_S = 0.5
_OWN_NODE_POLL_S = 2


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    alive: bool
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    def amount(self, resource: str) -> float:
        return self.resources.get(resource, 0)


def all_nodes() -> list[Node]:
    """Every node, including those that have died."""
    return [
        Node(n["NodeID"], n["NodeManagerAddress"], n["Alive"], n.get("Resources", {}), n["Labels"])
        for n in ray.nodes()
    ]


def live_nodes() -> list[Node]:
    return [node for node in all_nodes() if node.alive]


def bundle_nodes(group: PlacementGroup) -> dict[int, Node]:
    """The node of each bundle, by index, without those that Ray has yet to place or replace."""
    # `group.ready()` would start a worker process just to tell us.
    table = placement_group_table(group)
    if table["state"] not in ("CREATED", "RESCHEDULING"):
        return {}
    by_id, homes = {node.id: node for node in live_nodes()}, table["bundles_to_node_id"]
    return {index: by_id[homes[index]] for index in sorted(homes) if homes[index] in by_id}


def placed_nodes(group: PlacementGroup) -> list[Node] | None:
    """The node of each bundle, once all are placed."""
    found = bundle_nodes(group)
    return list(found.values()) if found and len(found) == group.bundle_count else None


def describe_nodes(nodes: Sequence[Node], resource: str) -> str:
    listed = ", ".join(f"{n.address} with {n.amount(resource):g} {resource}" for n in nodes[:16])
    more = ", ..." * (len(nodes) > 16)
    return f"{len(nodes)} node{'s' * (len(nodes) != 1)}: {listed}{more}"


def find_group(name_or_id: str) -> PlacementGroup:
    """The caller's placement group, from any of Ray's namespaces, since a job has its own."""
    groups = {key: g for key, g in placement_group_table().items() if g["state"] != "REMOVED"}
    found = [key for key, group in groups.items() if name_or_id in (key, group["name"] or key)]
    if len(found) > 1:
        raise LayoutError(
            f"several placement groups are called {name_or_id!r}; give an id: {', '.join(found)}"
        )
    if not found:
        others = ", ".join(group["name"] or key for key, group in groups.items()) or "none"
        raise LayoutError(f"there is no placement group {name_or_id!r}; the cluster has {others}")
    return PlacementGroup(ray.PlacementGroupID.from_hex(found[0]))


async def until_draining(node_ids: Collection[str]) -> set[str]:
    """Waits until Ray drains some of these nodes, as when a pod is deleted, and returns those."""
    while True:
        await asyncio.sleep(_DRAINING_POLL_S)
        if leaving := (await in_daemon_thread(draining_nodes, "nodes")).intersection(node_ids):
            return leaving


async def until_evicted() -> None:
    """Waits until the controller's node drains, since the signal that ends it never reaches us."""
    await until_draining([ray.get_runtime_context().get_node_id()])


async def watch_own_node() -> None:
    """Raises once Ray counts the controller's node as dead, after which no worker can be had."""
    own = ray.get_runtime_context().get_node_id()
    while own in {node.id for node in await in_daemon_thread(live_nodes, "nodes")}:  # noqa: ASYNC110
        await asyncio.sleep(_OWN_NODE_POLL_S)
    raise ServingError("Ray has lost the controller's node; start Ray there, and the server, again")

"""Ray's nodes and placement groups, as far as placement needs to know them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

NODE_ID_LABEL = "ray.io/node-id"
SLICE_LABEL = "ray.io/tpu-slice-name"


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
    """Those that have died too."""
    return [
        Node(n["NodeID"], n["NodeManagerAddress"], n["Alive"], n.get("Resources", {}), n["Labels"])
        for n in ray.nodes()
    ]


def live_nodes() -> list[Node]:
    return [node for node in all_nodes() if node.alive]


def bundle_nodes(group: PlacementGroup) -> dict[int, Node]:
    """By the bundle's index. Those that Ray has yet to place, or to place again, are left out."""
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

"""Finds the placement group that the caller made for us."""

import asyncio

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from orchestrator.cluster.nodes import Node, placed_nodes
from workers.errors import LayoutError

_POLL_S = 0.1


def find_group(name_or_id: str) -> PlacementGroup:
    """In any of Ray's namespaces, since a job has one of its own."""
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


async def nodes_of(group: PlacementGroup, timeout_s: float) -> list[Node]:
    for _ in range(round(timeout_s / _POLL_S) + 1):
        if nodes := placed_nodes(group):
            return nodes
        await asyncio.sleep(_POLL_S)
    raise LayoutError(f"Ray did not place the given placement group in {timeout_s:g} s")

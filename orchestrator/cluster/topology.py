"""The cluster's topology: Ray's nodes and placement groups, and the TPU slices among them."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from orchestrator.cluster.ray_internals import draining_nodes
from orchestrator.planning.hardware import GENERATIONS, SliceShape, slice_shape
from orchestrator.tasks import in_daemon_thread
from workers.errors import LayoutError, ServingError
from workers.runtime.transport.links import join_address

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


_TYPE, _TOPOLOGY, _WORKER = "ray.io/tpu-pod-type", "ray.io/tpu-topology", "ray.io/tpu-worker-id"
_BY_RAY_NAME = {generation.ray_name: generation for generation in GENERATIONS.values()}
_PORT = 8471

UNLABELLED = (
    "Ray recognises a TPU host by the variables TPU_ACCELERATOR_TYPE, TPU_TOPOLOGY, TPU_NAME and "
    f"TPU_WORKER_ID, and Sliceway supports {', '.join(GENERATIONS)}"
)


@dataclass(frozen=True)
class Slice:
    name: str
    shape: SliceShape
    nodes: Sequence[Node]  # Those that live, by worker id.
    fault: str  # Why it cannot be used, if so.

    def __str__(self) -> str:
        whole = "one host, for --devices-per-host 8" if self.shape.one_host else ""
        return f"{self.name} ({', '.join(filter(None, (str(self.shape), whole, self.fault)))})"


def shape_of(node: Node) -> SliceShape | None:
    generation = _BY_RAY_NAME.get(node.labels.get(_TYPE, "").partition("-")[0])
    topology = node.labels.get(_TOPOLOGY, "")
    if generation is None or topology not in generation.topologies:
        return None
    return slice_shape(generation, topology, int(node.amount("TPU")))


def find_slices(nodes: Iterable[Node]) -> list[Slice]:
    groups: dict[tuple[str, SliceShape], list[Node]] = {}
    for node in nodes:
        if node.alive and node.amount("TPU") and (shape := shape_of(node)):
            # Hosts that are slices in themselves may all have one name.
            name = node.id if shape.hosts == 1 else node.labels.get(SLICE_LABEL, node.id)
            groups.setdefault((name, shape), []).append(node)
    slices, draining = [], draining_nodes()
    for (name, shape), members in groups.items():
        members.sort(key=_worker_id)
        name = f"{members[0].address}/{name[:6]}" if shape.hosts == 1 else name
        slices.append(Slice(name, shape, members, _fault(shape, members, draining)))
    return sorted(slices, key=lambda each: each.name)


def _worker_id(node: Node) -> int:
    label = node.labels.get(_WORKER, "")
    return int(label) if label.isdigit() else -1


def _fault(shape: SliceShape, nodes: Sequence[Node], draining: Collection[str]) -> str:
    """Why the slice is unusable. Ray would reserve any whose worker 0 lives, and wait for ever."""
    counts = Counter(map(_worker_id, nodes))
    if shape.hosts > 1:
        if missing := [str(worker) for worker in range(shape.hosts) if worker not in counts]:
            return f"broken: it lacks worker {', '.join(missing)}"
        if len(nodes) > shape.hosts:
            return f"broken: {len(nodes)} nodes claim its {shape.hosts} worker ids"
    for node in nodes:
        chips = node.amount("TPU")  # Ray may count a host's chips or its devices.
        expected = chips in (shape.chips_per_host, shape.host_devices)
        if not expected or chips != nodes[0].amount("TPU"):
            return f"broken: {node.address} has {chips:g} of {shape.chips_per_host} chips"
    return "draining" if any(node.id in draining for node in nodes) else ""


def tpu_environment(
    shape: SliceShape, addresses: Sequence[str], rank: int
) -> dict[str, str | None]:
    """The variables that tell libtpu, as JAX starts, which chips belong to a host's stage.

    The stage is the whole slice or that host alone. All variables are set, since a node's own may
    describe a slice that it is no longer part of.
    """
    environment: dict[str, str | None] = {
        # Stages talk over our links, so libtpu must not wait for other slices.
        "MEGASCALE_*": None,
        # Without these, a process gets all of its host's chips.
        "TPU_VISIBLE_CHIPS": None,
        "TPU_VISIBLE_DEVICES": None,
    }
    if len(addresses) < shape.hosts:
        shape = shape.one_of_its_hosts()
        environment["TPU_TOPOLOGY_WRAP"] = "false,false,false"
    if len(addresses) == 1:
        addresses = ["localhost"]
    sizes = (*shape.sizes, 1)[:3]
    chips = ",".join(map(str, shape.host_sizes))
    hosts = ",".join(str(size // own) for size, own in zip(sizes, shape.host_sizes, strict=True))
    # libtpu knows most of these under an old name and a new one.
    return environment | {
        "TPU_TOPOLOGY": shape.topology,
        "TPU_CHIPS_PER_HOST_BOUNDS": chips,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": chips,
        "TPU_HOST_BOUNDS": hosts,
        "TPU_PROCESS_BOUNDS": hosts,
        "TPU_WORKER_ID": str(rank),
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_WORKER_HOSTNAMES": ",".join(addresses),
        "TPU_PROCESS_ADDRESSES": ",".join(join_address(host, _PORT) for host in addresses),
        "TPU_PROCESS_PORT": str(_PORT),
    }

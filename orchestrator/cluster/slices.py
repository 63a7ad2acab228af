"""TPU slices: finds them by the labels of Ray's nodes, and describes them to libtpu."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from orchestrator.cluster.nodes import SLICE_LABEL, Node
from orchestrator.cluster.ray_internals import draining_nodes
from orchestrator.planning.tpus import GENERATIONS, SliceShape, slice_shape
from workers.runtime.links import join_address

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

"""The variables that tell libtpu which chips belong together. It reads them once, as JAX starts."""

from collections.abc import Sequence

from orchestrator.planning.tpus import SliceShape
from workers.runtime.links import join_address

_PORT = 8471


def tpu_environment(
    shape: SliceShape, addresses: Sequence[str], rank: int
) -> dict[str, str | None]:
    """For one of the hosts of a stage, which is either the whole slice or that host alone.

    All of them are set, since a node's own may describe a slice that it is no longer part of.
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

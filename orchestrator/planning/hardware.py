"""What there is to run on, be it a live cluster or TPUs that have not been paid for yet."""

from dataclasses import dataclass

from orchestrator.config.settings import Settings
from orchestrator.planning.tpus import SliceShape, parse_slice
from workers.messages.startup import HostFacts, Platform
from workers.specs.backends import ceil_div


@dataclass(frozen=True)
class Hardware:
    platform: Platform
    device_kind: str
    memory: int  # Of a device; on CPU, of a machine. 0 if it is not known.
    nodes: tuple[int, ...] = (1,)  # The GPUs of each, or 1 on CPU. On TPU, see `slices`.
    machines: int = 1  # Several of Ray's nodes may share one.
    has_native_kernels: bool = False
    tpu: SliceShape | None = None
    slices: int = 1  # The most that a layout may take without being told to.
    is_live: bool = False  # So no more than this can be had.

    @classmethod
    def of_slices(cls, shape: SliceShape, slices: int = 1) -> "Hardware":
        generation = shape.generation
        return cls("tpu", generation.name, generation.device_bytes, tpu=shape, slices=slices)

    def room(self, host_devices: int) -> int:
        """How many workers with that many devices there is room for."""
        if self.tpu is not None:
            return self.slices * self.tpu.hosts
        each = host_devices if self.platform == "gpu" else 1
        return sum(devices // each for devices in self.nodes)

    def shortage(self, layout: Settings) -> str:
        """Why a live cluster has too few hosts for the layout, or "" if it has enough."""
        room = self.room(layout.host_devices)
        sharing = self.platform == "cpu" and len(self.nodes) == 1
        if not self.is_live or sharing or layout.num_hosts <= room:
            return ""
        return f"the layout needs {layout.num_hosts} hosts, but the cluster has room for {room}"

    def facts(self, settings: Settings) -> list[list[HostFacts]]:
        """What the hosts of each stage would report."""
        memory = self.memory
        if self.platform == "cpu":
            memory //= ceil_div(settings.num_hosts, self.machines) * settings.host_devices
        host = HostFacts(0, self.device_kind, memory, self.has_native_kernels)
        return [[host] * settings.hosts_per_stage] * settings.stages


def named_hardware(settings: Settings) -> Hardware | None:
    """What --tpu names, if it is given."""
    if settings.tpu is None:
        return None
    return Hardware.of_slices(parse_slice(settings.tpu, settings.devices_per_host))

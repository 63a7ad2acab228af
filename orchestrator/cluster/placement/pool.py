"""What all ways of reserving hosts have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ray.util.placement_group import PlacementGroup

from orchestrator.cluster.nodes import SLICE_LABEL, Node
from orchestrator.cluster.slices import shape_of
from orchestrator.cluster.tpu_environment import tpu_environment
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware
from workers.errors import LayoutError
from workers.messages.startup import Platform

POLL_S = 0.02


@dataclass(frozen=True, eq=False)
class Reservation:
    group: PlacementGroup
    bundle: int
    resources: Mapping[str, float]
    node: Node

    @property
    def node_id(self) -> str:
        return self.node.id

    @property
    def address(self) -> str:
        return self.node.address

    @property
    def tpu_slice(self) -> str | None:
        """The slice of several hosts that it is replaced along with."""
        shape = shape_of(self.node)
        return None if shape and shape.hosts == 1 else self.node.labels.get(SLICE_LABEL)


class HostShortage(LayoutError):
    pass


class HostPool(ABC):
    def __init__(self, layout: Settings, hardware: Hardware) -> None:
        self._layout, self._hardware = layout, hardware
        # With --device cpu, TPU slices are reserved and set up as usual, but their CPUs compute.
        self.platform: Platform = "cpu" if layout.device == "cpu" else hardware.platform
        self._held: list[Reservation] = []
        self._turn = asyncio.Lock()

    def workers_at(self, address: str) -> int:
        return sum(host.address == address for host in self._held)

    def environment(self, stage: Sequence[Reservation], rank: int) -> dict[str, str | None]:
        """What must be set on one of a stage's hosts before JAX starts."""
        shape = self._hardware.tpu
        return tpu_environment(shape, [host.address for host in stage], rank) if shape else {}

    async def reserve(
        self, count: int, timeout_s: float, doubtful: Collection[str]
    ) -> list[Reservation]:
        """All of them or none, in the order of ranks. `doubtful` nodes are used only if need be."""
        taken: list[Reservation] = []
        with ExitStack() as undo:
            try:
                # One replica at a time, or each might end up with half of what it needs.
                async with asyncio.timeout(timeout_s), self._turn:
                    while len(taken) < count:
                        for host in await self._take(count - len(taken), doubtful):
                            self._held.append(host)
                            taken.append(host)
                            undo.callback(self.release, host)
            except TimeoutError:
                raise self._shortage(timeout_s) from None
            undo.pop_all()
        return self._in_order(taken)

    def release(self, host: Reservation) -> None:
        self._held.remove(host)
        self._give_back(host)

    def _shortage(self, timeout_s: float) -> HostShortage:
        layout = self._layout
        shape = f"{layout.stages} stages of {layout.hosts_per_stage}"
        if layout.data_parallel_size > 1:
            shape = f"{layout.data_parallel_size} replicas of {shape}"
        wanted, there = self._describe()
        return HostShortage(
            f"not enough hosts: wanted {layout.num_hosts} ({shape}) {wanted}, but got "
            f"{len(self._held)} in {timeout_s:g} s. {there}. Add nodes or use fewer, or wait "
            "longer with --placement-timeout (at start) or --recovery-timeout."
        )

    def _in_order(self, hosts: list[Reservation]) -> list[Reservation]:
        return hosts

    @abstractmethod
    async def _take(self, most: int, doubtful: Collection[str]) -> list[Reservation]:
        """Waits for at least one more host. If it is cancelled, it keeps nothing."""

    @abstractmethod
    def _give_back(self, host: Reservation) -> None: ...

    @abstractmethod
    def _describe(self) -> tuple[str, str]:
        """What is wanted of the hosts, and what there is."""

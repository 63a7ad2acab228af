"""Reserves hosts for workers: single nodes, whole TPU slices, or the bundles of a given group."""

from orchestrator.cluster.placement.bundles import BundlePool
from orchestrator.cluster.placement.pool import HostPool, HostShortage, Reservation
from orchestrator.cluster.placement.single_nodes import NodePool
from orchestrator.cluster.placement.whole_slices import SlicePool
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware

__all__ = ["HostPool", "HostShortage", "Reservation", "open_pool"]


def open_pool(layout: Settings, hardware: Hardware) -> HostPool:
    if layout.placement_group is not None:
        return BundlePool(layout, hardware)
    return SlicePool(layout, hardware) if hardware.tpu else NodePool(layout, hardware)

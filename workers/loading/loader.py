"""Loads this host's share of a stage: on one thread, in the canonical order, a tensor at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.checkpoint.index import open_reader
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.loading import placement
from workers.loading.digests import checksum, order_digest
from workers.loading.dummy import DummyReader
from workers.loading.transforms import assemble, device_region
from workers.messages import Checkpoint, LoadReport, Piece, StagePlan
from workers.specs.layout import Layout, Slot
from workers.specs.weights import Parameter, Tensor

Weights = dict[str, jax.Array]


class Reader(Protocol):
    bytes_read: int

    def read(self, name: str, region: Region) -> NDArray[Any]:
        """The region's elements as a matrix, in the dtype in which they are stored."""


def load_stage(
    plan: StagePlan, mesh: Mesh, on_progress: OnProgress = ignore_progress
) -> tuple[Weights, LoadReport]:
    layout, reader = plan.layout, _open(plan, on_progress)
    devices = placement.local_devices(mesh)
    slots = layout.slots(plan.layers)
    shards: dict[str, dict[jax.Device, jax.Array]] = {slot.key: {} for slot in slots}
    pieces: list[Piece] = []
    loaded: list[Parameter] = []
    for slot in slots:
        on_progress("loading weights", len(loaded), len(slots))
        arrays = _device_arrays(layout, slot.parameter, list(devices), reader, pieces)
        for device, values in zip(devices.values(), arrays, strict=True):
            _place(slot, values, device, shards[slot.key])
        loaded.append(slot.parameter)
    on_progress("loading weights", len(loaded), len(slots))

    weights = {
        key: placement.join(array, mesh, list(shards[key].values()))
        for key, array in layout.arrays(plan.layers).items()
    }
    return weights, LoadReport(order_digest(loaded), tuple(pieces), reader.bytes_read)


def _open(plan: StagePlan, on_progress: OnProgress) -> Reader:
    if plan.checkpoint is None:
        return DummyReader()
    return _OneByOne(plan.checkpoint, on_progress)


class _OneByOne:
    def __init__(self, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        self._tensors, self._reader = (
            checkpoint.tensors,
            open_reader(checkpoint.source, on_progress),
        )
        self.bytes_read = 0

    def read(self, name: str, region: Region) -> NDArray[Any]:
        (values,) = self._reader.stream([Read(name, self._tensors[name], region)])
        self.bytes_read = self._reader.bytes_read
        return values


def _device_arrays(
    layout: Layout, parameter: Parameter, ranks: Sequence[int], reader: Reader, pieces: list[Piece]
) -> Iterator[NDArray[Any]]:
    """The parameter's array for each of `ranks`. Appends what it reads to `pieces`."""
    parts = [_read_part(layout, part, ranks, reader, pieces) for part in parameter.parts]
    for device_pieces in zip(*parts, strict=True):
        yield assemble(layout, parameter, device_pieces)


def _read_part(
    layout: Layout, tensor: Tensor, ranks: Sequence[int], reader: Reader, pieces: list[Piece]
) -> list[NDArray[Any]]:
    """Reads the host's share once, and gives each device a view of its own part of that."""
    regions = [device_region(layout, tensor, rank) for rank in ranks]
    share = Region(regions[0].top, regions[-1].bottom, regions[0].left, regions[-1].right)
    values = reader.read(tensor.name, share)
    views = {
        region: values[
            region.top - share.top : region.bottom - share.top,
            region.left - share.left : region.right - share.left,
        ]
        for region in regions
    }
    pieces += (
        Piece(tensor.name, region, checksum(tensor.name, region, view))
        for region, view in views.items()
        if region.size
    )
    return [views[region] for region in regions]


def _place(
    slot: Slot, values: NDArray[Any], device: jax.Device, shards: dict[jax.Device, jax.Array]
) -> None:
    if slot.depth is None:
        shards[device] = jax.device_put(values, device)
    else:
        stack = shards[device] if slot.depth else placement.zeros_on(device, slot.array)
        shards[device] = placement.set_layer(stack, slot.depth, values)
    # Transfers left to queue up would each keep their host copy alive.
    shards[device].block_until_ready()

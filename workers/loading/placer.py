"""Puts strips of tensors into the arrays of this host's devices, and digests them on the way."""

from collections import Counter
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.kernels.matrix import MATRICES
from workers.loading import global_arrays
from workers.loading.digests import MODULUS, checksum
from workers.loading.shard_buffers import open_shard_buffer
from workers.loading.targets import Home, Target
from workers.messages.startup import Piece
from workers.specs.layout import SCALES, Layout


class Placer:
    """Fills a host's arrays. The result does not depend on the order in which strips come."""

    def __init__(self, layout: Layout, layers: range, mesh: Mesh) -> None:
        self._sharding = layout.sharding
        self._mesh = mesh
        self._arrays = layout.arrays(layers)
        self._devices = global_arrays.local_devices(mesh)
        self._buffers = {
            (key, rank): open_shard_buffer(array, device, layout.backend)
            for key, array in self._arrays.items()
            for rank, device in self._devices.items()
        }
        self._checksums: Counter[tuple[str, Region]] = Counter()

    def place(self, target: Target, strip: Region, raw: NDArray[Any]) -> None:
        """Places one of the target's strips. `raw` has its elements as they are stored."""
        if target.tensor.block:
            self._place_stored_scales(target, raw.reshape(strip.shape))
            return
        parameter, device = target.placed.parameter, self._devices[target.homes[0].rank]
        dtype = self._sharding.dtype if parameter.is_matrix else "float32"
        values, scales = MATRICES[type(parameter.method)].load(raw, parameter.method, dtype, device)
        for features in {home.features for home in target.homes}:
            if not (own := _overlap(features, strip)).size:
                continue
            name = target.tensor.name
            piece = _span(target) if parameter.num_experts else features
            self._checksums[name, piece] += checksum(name, own, _cut(raw, strip, own))
            for home in (home for home in target.homes if home.features == features):
                self._write_values(target, home, own.top, _cut(values, strip, own))
                if scales is not None:
                    rows = scales[own.top - strip.top : own.bottom - strip.top]
                    self._write_scales(target, home, own.top, rows)

    def pieces(self) -> tuple[Piece, ...]:
        return tuple(Piece(*key, total % MODULUS) for key, total in sorted(self._checksums.items()))

    def finish(self) -> dict[str, Array]:
        return {
            key: global_arrays.join(
                array, self._mesh, [self._buffers.pop((key, n)).finish() for n in self._devices]
            )
            for key, array in self._arrays.items()
        }

    def _place_stored_scales(self, target: Target, raw: NDArray[Any]) -> None:
        name = target.tensor.name
        self._checksums[name, target.region] = checksum(name, target.region, raw)
        write = self._write_scales if target.placed.scales else self._write_values
        for home in (home for home in target.homes if home.features.size):
            rows = np.arange(home.features.top, home.features.bottom)
            each = target.tensor.block[0] or target.tensor.axes[0].size
            write(target, home, home.features.top, raw.astype(np.float32)[rows // each])

    def _write_values(self, target: Target, home: Home, row: int, rows: NDArray[Any]) -> None:
        for dimension, axis in enumerate(target.tensor.axes):
            rows = self._sharding.pad_heads(axis, rows, dimension)
        buffer, top = self._buffers[target.placed.key, home.rank], self._top(target, home, row)
        if target.placed.parameter.is_matrix:
            buffer.write((*home.place, top, 0), rows)
        else:
            buffer.write((*home.place, top), rows[:, 0])

    def _write_scales(self, target: Target, home: Home, row: int, rows: NDArray[Any]) -> None:
        """Writes `rows` of [outputs, the whole matrix's tiles]."""
        parameter, held = target.placed.parameter, range(home.features.left, home.features.right)
        rows = rows[:, parameter.method.whole_tiles(self._sharding, parameter.inputs, held)]
        rows = self._sharding.pad_heads(target.tensor.axes[0], rows, 0)
        start = (*home.place, 0, self._top(target, home, row))
        self._buffers[target.placed.key + SCALES, home.rank].write(start, rows.T)

    def _top(self, target: Target, home: Home, row: int) -> int:
        """Where a row of the tensor lies among the device's output features, which are padded."""
        axis, own = target.tensor.axes[0], row - home.features.top
        if axis.paged_head:
            own = own // axis.paged_head * self._sharding.head_dim(axis)
        return target.top + own


def _span(target: Target) -> Region:
    """The region of all of a host's devices. Experts are many, so each is reported once."""
    first, last = target.homes[0].features, target.homes[-1].features
    return Region(first.top, last.bottom, first.left, last.right)


def _overlap(features: Region, strip: Region) -> Region:
    top = max(features.top, strip.top)
    return features._replace(top=top, bottom=max(top, min(features.bottom, strip.bottom)))


def _cut(values: NDArray[Any], held: Region, part: Region) -> NDArray[Any]:
    return values[
        part.top - held.top : part.bottom - held.top, part.left - held.left : part.right - held.left
    ]

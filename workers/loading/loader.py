"""Loads this host's share of a stage: on one thread, a strip of a tensor at a time."""

import re
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.checkpoint.index import open_reader
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.kernels.matrix import MATRICES
from workers.loading.device_arrays import join, local_devices, open_shard_buffer
from workers.loading.fingerprint import MODULUS, checksum, index_keys, order_digest
from workers.loading.iterator_loader import IteratorLoader
from workers.loading.targets import Delivery, Home, Strips, Target, host_targets
from workers.messages.startup import Checkpoint, LoadReport, Piece, StagePlan
from workers.specs.layout import SCALES, Layout, stage_parameters
from workers.specs.tensors import STORED_FP8


def load_stage(
    plan: StagePlan, mesh: Mesh, on_progress: OnProgress = ignore_progress
) -> tuple[dict[str, Array], LoadReport]:
    layout, supply = plan.layout, _open(plan, on_progress)
    targets = host_targets(layout, plan.layers, list(local_devices(mesh)))
    strips = [(target, strip) for target in targets for strip in target.strips()]
    placer = Placer(layout, plan.layers, mesh)
    with closing(supply.deliver(strips)) as delivered:
        for done, strip in enumerate(delivered, 1):
            placer.place(*strip)
            on_progress("loading weights", done, len(strips))
    order = order_digest(stage_parameters(layout.config, plan.layers))
    return placer.finish(), LoadReport(order, placer.pieces(), supply.bytes_read)


def _open(plan: StagePlan, on_progress: OnProgress) -> "IteratorLoader | DummyLoader | _FileLoader":
    if plan.factory is not None:
        return IteratorLoader(plan.factory, plan.layout.config, on_progress)
    return DummyLoader() if plan.checkpoint is None else _FileLoader(plan.checkpoint, on_progress)


class _FileLoader:
    """Reads the strips from a checkpoint's files, in the canonical order."""

    def __init__(self, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        self._stored = checkpoint.tensors
        self._reader = open_reader(checkpoint.source, on_progress)

    @property
    def bytes_read(self) -> int:
        return self._reader.bytes_read

    def deliver(self, strips: Strips) -> Delivery:
        reads = [self._read(target, strip) for target, strip in strips]
        with closing(self._reader.stream(reads)) as found:
            for (target, strip), values in zip(strips, found, strict=True):
                turned = self._stored[target.tensor.name].turned
                yield target, strip, np.ascontiguousarray(values.T) if turned else values

    def _read(self, target: Target, strip: Region) -> Read:
        name = target.tensor.name
        stored = self._stored[name]
        if target.tensor.block:  # Its axes of length one may differ from ours.
            stored = replace(stored, shape=strip.shape)
        elif stored.turned:
            width, first = stored.turned
            stored = replace(stored, shape=(stored.shape[1], width), turned=None)
            strip = Region(strip.left, strip.right, first + strip.top, first + strip.bottom)
        return Read(name, stored, strip)


_NORMS = re.compile(r"(norm|\bln_)\w*\.weight$")
_LEVELS = np.linspace(-0.03, 0.03, 256)
_FP8_SCALE = 2**-12
_MATRIX_VALUES = _LEVELS.astype(ml_dtypes.bfloat16)
_NORM_VALUES = (1 + _LEVELS).astype(ml_dtypes.bfloat16)
_FP8_VALUES = (_LEVELS / _FP8_SCALE).astype(ml_dtypes.float8_e4m3fn)
_SCALE_VALUES = ((1 + _LEVELS) * _FP8_SCALE).astype(np.float32)


class DummyLoader:
    """Makes weights up. Each follows from its name and index, so all layouts get one model."""

    bytes_read = 0

    def deliver(self, strips: Strips) -> Delivery:
        for target, strip in strips:
            rows, columns = (k.astype(np.uint32) for k in index_keys(target.tensor.name, strip))
            yield target, strip, _levels(target)[np.outer(rows, columns) >> 24]


def _levels(target: Target) -> NDArray[Any]:
    if target.tensor.dtypes == STORED_FP8:
        return _FP8_VALUES
    if target.tensor.block and target.placed.scales:
        return _SCALE_VALUES
    is_norm = not target.placed.parameter.is_matrix and _NORMS.search(target.tensor.name)
    return _NORM_VALUES if is_norm else _MATRIX_VALUES


class Placer:
    """Fills a host's arrays. The result does not depend on the order in which strips come."""

    def __init__(self, layout: Layout, layers: range, mesh: Mesh) -> None:
        self._sharding = layout.sharding
        self._mesh = mesh
        self._arrays = layout.arrays(layers)
        self._devices = local_devices(mesh)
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
        dtype = self._sharding.dtype if parameter.is_matrix and not parameter.exact else "float32"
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
            key: join(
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

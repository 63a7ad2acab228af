"""Loads this host's share of a stage: on one thread, a strip of a tensor at a time."""

import re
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
from workers.loading import global_arrays
from workers.loading.digests import index_keys, order_digest
from workers.loading.iterator_loader import IteratorLoader
from workers.loading.placer import Placer
from workers.loading.targets import Delivery, Strips, Target, host_targets
from workers.messages.startup import Checkpoint, LoadReport, StagePlan
from workers.specs.tensors import STORED_FP8
from workers.specs.weights import stage_parameters


def load_stage(
    plan: StagePlan, mesh: Mesh, on_progress: OnProgress = ignore_progress
) -> tuple[dict[str, Array], LoadReport]:
    layout, supply = plan.layout, _open(plan, on_progress)
    targets = host_targets(layout, plan.layers, list(global_arrays.local_devices(mesh)))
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

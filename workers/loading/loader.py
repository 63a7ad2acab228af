"""Loads this host's share of a stage: on one thread, a strip of a tensor at a time."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.checkpoint.index import open_reader
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.loading import placement
from workers.loading.arrivals import Arrivals
from workers.loading.digests import order_digest
from workers.loading.dummy import MadeUp
from workers.loading.placer import Placer
from workers.loading.targets import Target, host_targets
from workers.messages import Checkpoint, LoadReport, StagePlan
from workers.specs.weights import stage_parameters

Weights = dict[str, jax.Array]
_Strips = Sequence[tuple[Target, Region]]


class _Supply(Protocol):
    @property
    def bytes_read(self) -> int: ...

    def deliver(
        self, strips: _Strips
    ) -> Generator[tuple[Target, Region, NDArray[Any]], None, None]:
        """Each strip once, with its elements as they are stored."""


def load_stage(
    plan: StagePlan, mesh: Mesh, on_progress: OnProgress = ignore_progress
) -> tuple[Weights, LoadReport]:
    layout, supply = plan.layout, _open(plan, on_progress)
    targets = host_targets(layout, plan.layers, list(placement.local_devices(mesh)))
    strips = [(target, strip) for target in targets for strip in target.strips(layout)]
    placer = Placer(layout, plan.layers, mesh)
    with closing(supply.deliver(strips)) as delivered:
        for done, strip in enumerate(delivered, 1):
            placer.place(*strip)
            on_progress("loading weights", done, len(strips))
    order = order_digest(stage_parameters(layout.config, plan.layers))
    return placer.finish(), LoadReport(order, placer.pieces(), supply.bytes_read)


def _open(plan: StagePlan, on_progress: OnProgress) -> _Supply:
    if plan.factory is not None:
        return Arrivals(plan.factory, plan.layout.config, on_progress)
    return MadeUp() if plan.checkpoint is None else _Files(plan.checkpoint, on_progress)


class _Files:
    """Delivers in the canonical order."""

    def __init__(self, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        self._stored, self._reader = checkpoint.tensors, open_reader(checkpoint.source, on_progress)

    @property
    def bytes_read(self) -> int:
        return self._reader.bytes_read

    def deliver(
        self, strips: _Strips
    ) -> Generator[tuple[Target, Region, NDArray[Any]], None, None]:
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

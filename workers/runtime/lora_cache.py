"""A host's CPU cache of LoRA adapters, cut for its devices and ready for a slot."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.loading import global_arrays
from workers.loading.adapters import Factors
from workers.loading.transforms import pad_heads, write_panels
from workers.messages.startup import StagePlan
from workers.messages.steps import LoadLoRA
from workers.specs.adapter_sites import (
    DOWN,
    RANKS,
    UP,
    adapter_sites,
    one_adapter,
    output_places,
    padded_rank,
)
from workers.specs.backends import round_up
from workers.specs.layout import Layout
from workers.specs.tensors import Axis

Shard = dict[str, NDArray[Any]]


class LoraCpuCache:
    """The controller says what goes where, so hosts never ask for anything."""

    def __init__(self, plan: StagePlan, mesh: Mesh) -> None:
        self._plan, self._mesh, self._devices = plan, mesh, global_arrays.local_devices(mesh)
        self._lora_cache: dict[int, list[Shard]] = {}

    def take(self, fill: LoadLoRA, factors: Factors) -> list[Shard]:
        """What is to go into the slot, for each of this host's devices."""
        if fill.tensors is not None:
            plan, rank = self._plan, self._plan.limits.adapter_rank
            self._lora_cache[fill.entry] = [
                cut_adapter(plan.layout, plan.layers, rank, factors, n) for n in self._devices
            ]
        return self._lora_cache[fill.entry]

    def place(self, shards: list[Shard]) -> dict[str, jax.Array]:
        plan, pairs = self._plan, list(zip(shards, self._devices.values(), strict=True))
        return {
            key: global_arrays.join(
                array, self._mesh, [jax.device_put(shard[key], device) for shard, device in pairs]
            )
            for key, array in one_adapter(
                plan.layout, plan.layers, plan.limits.adapter_rank
            ).items()
        }


def cut_adapter(
    layout: Layout, layers: range, max_rank: int, factors: Factors, device: int
) -> Shard:
    """The arrays of `one_adapter`. What the adapter leaves alone is zero."""

    def own(matrix: NDArray[Any], axis: Axis, dimension: int) -> NDArray[Any]:
        start, stop, _ = layout.sharding.share(axis, device)
        piece = matrix[:, start:stop] if dimension else matrix[start:stop]
        return pad_heads(layout.sharding, axis, piece, dimension)

    arrays = one_adapter(layout, layers, max_rank)
    shard = {key: np.zeros(array.shape, array.dtype) for key, array in arrays.items()}
    for site in adapter_sites(layout.config, layers):
        downs, ups, ranks = (shard[site.key + suffix][site.depth] for suffix in (DOWN, UP, RANKS))
        for number, part in enumerate(site.parameter.parts):
            if (name := site.name(part)) + DOWN not in factors:
                continue
            outputs, inputs = part.axes[:: -1 if site.lookup else 1]
            down, up = own(factors[name + DOWN], inputs, 1), own(factors[name + UP], outputs, 0)
            _write(downs.T if site.lookup else downs, number * padded_rank(max_rank), down)
            _write(ups.T if ups.ndim == 2 else ups, output_places(layout, site)[number], up)
            ranks[number] = round_up(len(down), 2)  # Inputs in bf16 go in pairs.
    return shard


def _write(matrix: NDArray[Any], top: int, rows: NDArray[Any]) -> None:
    if matrix.ndim == 2:
        matrix[top : top + len(rows), : rows.shape[1]] = rows
    elif rows.size:
        write_panels(matrix, top, rows)

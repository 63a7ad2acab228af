"""What a host takes from each of the checkpoint's tensors, and where that goes. No JAX."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.specs.backends import PANEL
from workers.specs.layout import Layout, Placement
from workers.specs.parameters import Parameter
from workers.specs.tensors import Sharding, Tensor

# Tensors are handled in strips of whole rows, so that no copy of a large one is ever made.
_STRIP_ELEMENTS = 1 << 22


class Home(NamedTuple):
    """A device that gets some of a tensor."""

    rank: int
    place: tuple[int, ...]  # Of the layer and the expert in its array, where those are stacked.
    features: Region  # Those of the matrix, if the tensor holds its scales.


class Target(NamedTuple):
    tensor: Tensor
    placed: Placement
    top: int  # The tensor's first output feature in the fused array.
    homes: list[Home]
    region: Region  # What the host has to read.

    def strips(self) -> Iterator[Region]:
        """The parts of the region that are handled at once. They never cut through a head."""
        region, unit = self.region, self.tensor.axes[0].paged_head or PANEL
        rows = max(1, _STRIP_ELEMENTS // math.prod(self.tensor.shape[1:]) // unit) * unit
        if self.tensor.block:
            rows = region.bottom
        for top in range(region.top, region.bottom, rows):
            yield region._replace(top=top, bottom=min(top + rows, region.bottom))


Strips = Sequence[tuple[Target, Region]]
Delivery = Generator[tuple[Target, Region, NDArray[Any]], None, None]  # With the stored elements.


def host_targets(layout: Layout, layers: range, ranks: Sequence[int]) -> list[Target]:
    """The targets of the host that has the devices `ranks`, in the canonical order."""
    targets, sharding = [], layout.sharding
    for placed in layout.placements(layers):
        parameter, depth = placed.parameter, () if placed.depth is None else (placed.depth,)
        templates, top = [], 0
        for part in parameter.parts:
            shares = {rank: _features(sharding, part, rank) for rank in ranks}
            for tensor in parameter.method.tensors(part):
                if (region := host_region(sharding, parameter, tensor, ranks)).size:
                    templates.append((tensor, top, shares, region))
            top += sharding.size(part.axes[0])
        for expert in parameter.experts:
            places = {rank: depth for rank in ranks if expert is None} | {
                rank: (*depth, held.index(expert))
                for rank in ranks
                if expert is not None
                and expert in (held := sharding.experts_on(parameter.num_experts, rank))
            }
            for tensor, top, shares, region in templates if places else ():
                homes = [Home(rank, place, shares[rank]) for rank, place in places.items()]
                targets.append(Target(tensor.of_expert(expert), placed, top, homes, region))
    return targets


def host_region(
    sharding: Sharding,
    parameter: Parameter,
    tensor: Tensor,
    ranks: Sequence[int],
    whole_rows: bool = False,
) -> Region:
    """What the host reads of a tensor, if it has that tensor's expert."""
    rows, *columns = tensor.shape
    whole = Region(0, rows, 0, math.prod(columns))
    first, last = (_features(sharding, tensor, rank) for rank in (ranks[0], ranks[-1]))
    share = Region(first.top, last.bottom, first.left, last.right)
    if not share.size:
        return share
    if tensor.block:
        return whole  # Scales are few.
    if whole_rows or parameter.method.quantizes_on_load:
        return whole._replace(top=share.top, bottom=share.bottom)
    return share


def _features(sharding: Sharding, tensor: Tensor, device: int) -> Region:
    rows, *columns = (sharding.share(axis, device)[:2] for axis in tensor.axes)
    return Region(*rows, *(columns[0] if columns else (0, 1)))

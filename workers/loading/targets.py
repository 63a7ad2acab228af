"""What a host takes from each of the checkpoint's tensors, and where that goes. No JAX."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workers.checkpoint.reader import Region
from workers.specs.layout import Layout, Slot
from workers.specs.tensors import Parameter, Tensor

# Tensors are handled in strips of whole rows, so that no copy of a large one is ever made.
_STRIP_ELEMENTS = 1 << 22


class Home(NamedTuple):
    """A device that gets some of a tensor."""

    rank: int
    place: tuple[int, ...]  # Of the layer and the expert in its array, where those are stacked.
    features: Region  # Those of the matrix, if the tensor holds its scales.


class Target(NamedTuple):
    tensor: Tensor
    slot: Slot
    top: int  # The tensor's first output feature in the fused array.
    homes: list[Home]
    region: Region  # What the host has to read.

    def strips(self, layout: Layout) -> Iterator[Region]:
        """They never cut through a head."""
        region, head = self.region, layout.config.head_dim
        columns = math.prod(self.tensor.shape(layout.config)[1:])
        rows = max(1, _STRIP_ELEMENTS // columns // head) * head
        if self.tensor.block:
            rows = region.bottom
        for top in range(region.top, region.bottom, rows):
            yield region._replace(top=top, bottom=min(top + rows, region.bottom))


def host_targets(layout: Layout, layers: range, ranks: Sequence[int]) -> list[Target]:
    """For the host that has the devices `ranks`, in the canonical order."""
    targets = []
    for slot in layout.slots(layers):
        parameter, depth = slot.parameter, () if slot.depth is None else (slot.depth,)
        templates, top = [], 0
        for number, part in enumerate(parameter.parts):
            shares = {rank: _features(layout, part, rank) for rank in ranks}
            for tensor in (part, *parameter.scales[number : number + 1]):
                if (region := host_region(layout, parameter, tensor, ranks)).size:
                    templates.append((tensor, top, shares, region))
            top += layout.size(part.axes[0])
        for expert in parameter.experts(layout.config):
            places = {rank: depth for rank in ranks if expert is None} | {
                rank: (*depth, held.index(expert))
                for rank in ranks
                if expert is not None and expert in (held := layout.experts_on(rank))
            }
            for tensor, top, shares, region in templates if places else ():
                homes = [Home(rank, place, shares[rank]) for rank, place in places.items()]
                targets.append(Target(tensor.of_expert(expert), slot, top, homes, region))
    return targets


def host_region(
    layout: Layout,
    parameter: Parameter,
    tensor: Tensor,
    ranks: Sequence[int],
    whole_rows: bool = False,
) -> Region:
    """What the host reads of a tensor, if it has that tensor's expert."""
    rows, *columns = tensor.shape(layout.config)
    whole = Region(0, rows, 0, math.prod(columns))
    first, last = (_features(layout, tensor, rank) for rank in (ranks[0], ranks[-1]))
    share = Region(first.top, last.bottom, first.left, last.right)
    if not share.size:
        return share
    if tensor.block:
        return whole  # Scales are few.
    # A row's scale follows from all of the row, so that it is the same in every layout.
    if whole_rows or (parameter.scheme and not parameter.scales):
        return whole._replace(top=share.top, bottom=share.bottom)
    return share


def _features(layout: Layout, tensor: Tensor, device: int) -> Region:
    rows, *columns = (layout.share(axis, device)[:2] for axis in tensor.axes)
    return Region(*rows, *(columns[0] if columns else (0, 1)))

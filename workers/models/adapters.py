"""Finds, for each use of a matrix, the adapters that may add to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from workers.kernels.low_rank import LowRank
from workers.specs.adapter_sites import DOWN, RANKS, UP, Site, adapter_sites
from workers.specs.layout import LayerGroup, Layout
from workers.specs.tensors import Parameter

ADAPTED = "_adapters"  # Follows a matrix's name among a block's parameters, as `_bias` does.


class Adapters:
    """For one trace. `slots` has each token's, and is empty if the stage takes no adapters."""

    def __init__(
        self, layout: Layout, layers: range, weights: Mapping[str, jax.Array], slots: jax.Array
    ) -> None:
        self._layout, self._weights, self._slots = layout, weights, slots
        sites = adapter_sites(layout.config, layers) if len(slots) else ()
        self._sites = {(site.parameter.parts, site.lookup): site for site in sites}

    def site(self, parameter: Parameter, lookup: bool = False) -> Site | None:
        return self._sites.get((parameter.parts, lookup))

    def at(self, parameter: Parameter, lookup: bool = False) -> LowRank | None:
        if (site := self.site(parameter, lookup)) is None:
            return None
        down, up, ranks = (self._weights[site.key + suffix] for suffix in (DOWN, UP, RANKS))
        sizes = tuple(self._layout.size(part.axes[lookup]) for part in parameter.parts)
        return LowRank(down, up, ranks, jnp.int32(site.depth), self._slots, sizes)

    def of_layer(self, group: LayerGroup, offset: int, repeat: Any) -> dict[str, LowRank]:
        """Parameters for the layer at that offset, in that repeat of the group."""
        period = range(group.first, group.first + group.period)
        sites = [site for site in self._sites.values() if site.parameter.layer in period]
        found = {}
        for site in sites:
            if site.parameter.layer == period[offset] and (own := self.at(site.parameter)):
                stride = sum(other.key == site.key for other in sites)
                depth = jnp.int32(site.depth + repeat * stride)
                found[site.parameter.name + ADAPTED] = replace(own, depth=depth)
        return found

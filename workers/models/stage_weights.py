"""Hands a stage's arrays to its layers as parameters, with any adapters, in repeating groups."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Carry, Weights
from workers.kernels.low_rank import LowRank
from workers.models.blocks import ADAPTED, Parameters, as_parameters
from workers.specs.layout import LayerGroup, Layout, Placement
from workers.specs.lora import DOWN, RANKS, UP, Site, adapter_sites
from workers.specs.parameters import Parameter


class Repeat(NamedTuple):
    """One layer of a `LayerGroup`. Under a scan, only `like` is known while tracing."""

    weights: Parameters
    like: int  # The layer at its place in the group's first repeat.
    number: Any  # Of the repeat.


class StageWeights:
    """A stage's weights for one trace. `slots` has each token's adapter, if there can be any."""

    def __init__(self, layout: Layout, layers: range, weights: Weights, slots: Array) -> None:
        self._sharding = layout.sharding
        self._weights = weights
        self._slots = slots
        self._placements = layout.placements(layers)
        sites = adapter_sites(layout.config, layers) if len(slots) else ()
        self._sites = {(site.parameter.parts, site.lookup): site for site in sites}

    def site(self, parameter: Parameter, lookup: bool = False) -> Site | None:
        return self._sites.get((parameter.parts, lookup))

    def adapters(self, parameter: Parameter, lookup: bool = False) -> LowRank | None:
        if (site := self.site(parameter, lookup)) is None:
            return None
        down, up, ranks = (self._weights[site.key + suffix] for suffix in (DOWN, UP, RANKS))
        sizes = tuple(self._sharding.size(part.axes[lookup]) for part in parameter.parts)
        return LowRank(down, up, ranks, jnp.int32(site.depth), self._slots, sizes)

    def of_end(self, wanted: Iterable[Parameter], lookup: bool = False) -> Parameters:
        """Parameters outside the layers, by their own names even where they are tied."""
        held = {placed.parameter.parts: placed for placed in self._placements}
        found = {}
        for parameter in wanted:
            (found[parameter.name],) = self._of([held[parameter.parts]]).values()
            found[parameter.name + ADAPTED] = self.adapters(parameter, lookup)
        return found

    def run(
        self, group: LayerGroup, layer: Callable[[Carry, Repeat], Carry], carry: Carry
    ) -> Carry:
        """Runs a group's layers: once or, if their weights are stacked, under `lax.scan`.

        A kernel's operand that is sliced from a stack is copied first. So the scan slices neither
        the caches nor the experts: each stays one flat array, and a layer is told where its part
        begins. Nor does it slice a matrix with several tiles of scales, which goes to a kernel too.
        """
        stacked, period = group.repeats > 1, range(group.first, group.first + group.period)
        sliced, tiled, experts = [], [], []
        for number in period:
            own = [placed for placed in self._placements if placed.parameter.layer == number]
            experts.append(self._of(placed for placed in own if placed.parameter.num_experts))
            dense = self._of(placed for placed in own if not placed.parameter.num_experts)
            tiled.append({k: v for k, v in dense.items() if stacked and getattr(v, "tiles", 1) > 1})
            sliced.append({k: v for k, v in dense.items() if k not in tiled[-1]})
        if stacked:
            experts = jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), experts)

        def once(carry: Carry, each: tuple[list[dict[str, Any]], Any]) -> tuple[Carry, None]:
            sliced, repeat = each
            for n, like in enumerate(period):
                weights = {name: replace(matrix, depth=repeat) for name, matrix in tiled[n].items()}
                weights |= {**sliced[n], **experts[n], **self._adapters_of(like, period, repeat)}
                carry = layer(carry, Repeat(weights, like, repeat))
            return carry, None

        if not stacked:
            return once(carry, (sliced, 0))[0]
        return lax.scan(once, carry, (sliced, jnp.arange(group.repeats)))[0]

    def _of(self, placements: Iterable[Placement]) -> Parameters:
        return as_parameters(self._sharding, self._weights, placements)

    def _adapters_of(self, like: int, period: range, repeat: Any) -> dict[str, LowRank]:
        sites = [site for site in self._sites.values() if site.parameter.layer in period]
        found = {}
        for site in sites:
            if site.parameter.layer == like and (own := self.adapters(site.parameter)):
                stride = sum(other.key == site.key for other in sites)
                depth = jnp.int32(site.depth + repeat * stride)
                found[site.parameter.name + ADAPTED] = replace(own, depth=depth)
        return found

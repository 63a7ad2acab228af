"""Hands a stage's weights to its layers, one group of repeating layers at a time."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.models.adapters import Adapters
from workers.models.blocks import (
    Parameters,
    Weights,
)
from workers.specs.layout import SCALES, LayerGroup, Layout, Slot

Carry = TypeVar("Carry")


def as_parameters(layout: Layout, weights: Weights, slots: Iterable[Slot]) -> Parameters:
    def parameter(slot: Slot) -> Matrix | jax.Array:
        values = weights[slot.key]
        if slot.scales is None:
            return Matrix(values) if slot.parameter.is_matrix else values
        spare = slot.scales.shape[-2] - layout.tiles(slot.parameter)
        return Matrix(values, weights[slot.key + SCALES], slot.parameter.scheme, spare)

    return {slot.parameter.name: parameter(slot) for slot in slots}


class Turn(NamedTuple):
    """One layer's turn in a `Repeat`. Under a scan, only `like` is known while tracing."""

    weights: Parameters
    like: int  # A layer of the same kind.
    number: Any
    first_expert: jax.Array


class Repeat(nnx.Module):
    """A group of layers, run once or, if its weights are stacked, under `lax.scan`.

    A kernel's operand that is sliced from a stack is copied first. So the scan slices neither the
    KV pool nor the experts: each stays one flat array, and a layer is told where its part begins.
    Nor does it slice a matrix with several tiles of scales, which goes to a kernel too.
    """

    def __init__(
        self, kernels: Kernels, weights: Weights, slots: list[Slot], group: LayerGroup
    ) -> None:
        self.kernels, self.group = kernels, group
        layout, stacked = kernels.layout, group.repeats > 1
        sliced, tiled, experts = [], [], []
        for number in range(group.first, group.first + group.period):
            own = [slot for slot in slots if slot.parameter.layer == number]
            experts.append(
                as_parameters(layout, weights, (s for s in own if s.parameter.per_expert))
            )
            dense = [slot for slot in own if not slot.parameter.per_expert]
            kept = [s for s in dense if stacked and s.scales and layout.tiles(s.parameter) > 1]
            tiled.append(as_parameters(layout, weights, kept))
            sliced.append(as_parameters(layout, weights, (s for s in dense if s not in kept)))
        if stacked:
            experts = jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), experts)
        self.sliced, self.tiled, self.experts = map(nnx.data, (sliced, tiled, experts))

    def __call__(
        self, run: Callable[[Carry, Turn], Carry], carry: Carry, adapters: Adapters
    ) -> Carry:
        group, experts = self.group, self.kernels.layout.experts

        def once(carry: Carry, each: tuple[list[Parameters], Any]) -> tuple[Carry, None]:
            sliced, repeat = each
            for n, own in enumerate(sliced):
                tiled = {name: replace(each, depth=repeat) for name, each in self.tiled[n].items()}
                weights = {**own, **tiled, **self.experts[n], **adapters.of_layer(group, n, repeat)}
                like = group.first + n
                turn = Turn(
                    weights, like, like + repeat * group.period, jnp.int32(repeat * experts)
                )
                carry = run(carry, turn)
            return carry, None

        if group.repeats == 1:
            return once(carry, (self.sliced, 0))[0]
        return lax.scan(once, carry, (self.sliced, jnp.arange(group.repeats)))[0]

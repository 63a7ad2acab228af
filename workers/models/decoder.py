"""One stage of the decoder, assembled from the blocks."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS
from workers.models.blocks import (
    Embedding,
    Layer,
    Linear,
    Offsets,
    Parameters,
    RmsNorm,
    Rotation,
    Weights,
    times,
)
from workers.specs.layout import SCALES, LayerGroup, Layout, Slot
from workers.specs.tensors import Axis

_Carry = tuple[jax.Array, jax.Array]  # The hidden state and the KV pool.

# Layers of the same kind share one trace.
_run_layer = jax.jit(Layer.__call__)


def as_parameters(layout: Layout, weights: Weights, slots: Iterable[Slot]) -> Parameters:
    def parameter(slot: Slot) -> Matrix | jax.Array:
        values = weights[slot.key]
        if slot.scales is None:
            return Matrix(values) if slot.parameter.is_matrix else values
        spare = slot.scales.shape[-2] - layout.tiles(slot.parameter)
        return Matrix(values, weights[slot.key + SCALES], slot.parameter.scheme, spare)

    return {slot.parameter.name: parameter(slot) for slot in slots}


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
        self, carry: _Carry, batch: Batch, rotation: Rotation, first_page: int, layer_pages: int
    ) -> _Carry:
        layout, group = self.kernels.layout, self.group

        def once(carry: _Carry, turn: tuple[list[Parameters], Any]) -> tuple[_Carry, None]:
            sliced, repeat = turn
            for n, own in enumerate(sliced):
                tiled = {name: replace(each, depth=repeat) for name, each in self.tiled[n].items()}
                weights = {**own, **tiled, **self.experts[n]}
                layer = Layer(self.kernels, weights, layout.config.windows[group.first + n])
                page = first_page + (repeat * group.period + n) * layer_pages
                offsets = Offsets(jnp.int32(page), jnp.int32(repeat * layout.experts))
                carry = _run_layer(layer, *carry, batch, rotation, offsets)
            return carry, None

        if group.repeats == 1:
            return once(carry, (self.sliced, 0))[0]
        return lax.scan(once, carry, (self.sliced, jnp.arange(group.repeats)))[0]


class Decoder(nnx.Module):
    """A stage's layers, with the embedding if they are the first."""

    def __init__(self, kernels: Kernels, weights: Weights, layers: range) -> None:
        self.layout, self.layers = kernels.layout, layers
        slots, groups = self.layout.slots(layers), self.layout.layer_groups(layers)
        table = as_parameters(self.layout, weights, slots[:1]).get("embedding")
        self.embedding = (
            None if table is None else Embedding(kernels, table, self.layout.size(Axis.HIDDEN))
        )
        self.groups = nnx.List(Repeat(kernels, weights, slots, group) for group in groups)

    def __call__(
        self, inputs: dict[str, jax.Array], pool: jax.Array, batch: Batch
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Takes the previous stage's tensors, and gives the next stage's and the updated pool."""
        x = inputs["hidden"] if self.embedding is None else self.embedding(batch.token_ids)
        carry = (x.astype(jnp.float32), pool)
        rotation = Rotation.at(batch.positions, self.layout)
        layer_pages = len(pool) // len(self.layers)
        for repeat in self.groups:
            before = repeat.group.first - self.layers.start
            carry = repeat(carry, batch, rotation, before * layer_pages, layer_pages)
        return {"hidden": carry[0].astype(self.layout.dtype)}, carry[1]


class Head(nnx.Module):
    """Hidden states to logits. Each device computes a range of the vocabulary, then all share."""

    def __init__(self, kernels: Kernels, weights: Weights, layers: range) -> None:
        self.layout = kernels.layout
        norm, table = head_slots(self.layout, layers)
        self.norm = RmsNorm(kernels, weights[norm.key])
        features = self.layout.size(Axis.VOCAB)
        parameters = as_parameters(self.layout, weights, [table])
        self.projection = Linear(kernels, parameters, table.key, features)

    def __call__(self, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        logits = self.projection(self.norm(hidden.astype(jnp.float32), rows), rows)
        if self.layout.width > 1:
            logits = lax.all_gather(logits, TENSOR_AXIS, axis=1, tiled=True)
        config = self.layout.config
        return times(logits[:, : config.vocab_size], config.multipliers.logits)


def head_slots(layout: Layout, layers: range) -> list[Slot]:
    """The last stage's final norm, and its own head or else the table that it is tied to."""
    slots = {slot.key: slot for slot in layout.slots(layers)}
    return [slots["final_norm"], slots.get("head") or slots["embedding"]]

"""One stage of the decoder, assembled from the blocks."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS
from workers.models.adapters import ADAPTED, Adapters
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


class _Carry(NamedTuple):
    hidden: jax.Array
    pool: jax.Array
    taps: dict[int, jax.Array]  # The inputs of some layers, for an EAGLE-3 head.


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
        self, carry: _Carry, batch: Batch, rotation: Rotation, adapters: Adapters, pages: range
    ) -> _Carry:
        """`pages` has the first page of each of the group's layers."""
        layout, group = self.kernels.layout, self.group

        def once(carry: _Carry, turn: tuple[list[Parameters], Any]) -> tuple[_Carry, None]:
            (x, pool, taps), (sliced, repeat) = carry, turn
            for n, own in enumerate(sliced):
                tiled = {name: replace(each, depth=repeat) for name, each in self.tiled[n].items()}
                weights = {**own, **tiled, **self.experts[n], **adapters.of_layer(group, n, repeat)}
                layer = Layer(self.kernels, weights, layout.config.windows[group.first + n])
                number = repeat * group.period + n
                taps = {
                    tap: jnp.where(tap == group.first + number, x, held)
                    for tap, held in taps.items()
                }
                page = pages.start + number * pages.step
                offsets = Offsets(jnp.int32(page), jnp.int32(repeat * layout.experts))
                x, pool = _run_layer(layer, x, pool, batch, rotation, offsets)
            return _Carry(x, pool, taps), None

        layers = range(group.first, group.first + group.period * group.repeats)
        start = carry._replace(taps={t: carry.hidden for t in layout.config.taps if t in layers})
        if group.repeats == 1:
            end = once(start, (self.sliced, 0))[0]
        else:
            end = lax.scan(once, start, (self.sliced, jnp.arange(group.repeats)))[0]
        return end._replace(taps=carry.taps | end.taps)


class Decoder(nnx.Module):
    """A stage's layers, with the embedding if they are the first."""

    def __init__(
        self, kernels: Kernels, weights: Weights, layers: range, adapters: Adapters
    ) -> None:
        layout = self.layout = kernels.layout
        self.layers, self.adapters = layers, nnx.static(adapters)
        slots, groups = layout.slots(layers), layout.layer_groups(layers)
        self.embedding = nnx.data(None)
        if table := as_parameters(layout, weights, slots[:1]).get("embedding"):
            own = adapters.at(slots[0].parameter, lookup=True)
            self.embedding = Embedding(kernels, table, layout.size(Axis.HIDDEN), own)
        self.groups = nnx.List(Repeat(kernels, weights, slots, group) for group in groups)

    def __call__(
        self, inputs: dict[str, jax.Array], pool: jax.Array, batch: Batch
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Takes the previous stage's tensors, and gives the next stage's and the updated pool.

        Tapped hidden states travel along, and the last stage joins them.
        """
        config, dtype = self.layout.config, self.layout.dtype
        x = inputs["hidden"] if self.embedding is None else self.embedding(batch.token_ids)
        earlier = {tap: inputs[tap_name(tap)] for tap in config.taps if tap < self.layers.start}
        carry = _Carry(x.astype(jnp.float32), pool, earlier)
        rotation = Rotation.at(batch.positions, self.layout)
        pages = range(0, len(pool), len(pool) // len(self.layers))
        for repeat in self.groups:
            before = repeat.group.first - self.layers.start
            carry = repeat(carry, batch, rotation, self.adapters, pages[before:])
        hidden = carry.hidden.astype(dtype)
        taps = {tap_name(tap): held.astype(dtype) for tap, held in carry.taps.items()}
        if config.taps and self.layers.stop == config.num_layers:
            taps = {"taps": jnp.hstack([taps.get(tap_name(tap), hidden) for tap in config.taps])}
        return {"hidden": hidden, **taps}, carry.pool


def tap_name(layer: int) -> str:
    return f"input_of_{layer}"


class Head(nnx.Module):
    """Hidden states to logits. Each device computes a range of the vocabulary, then all share."""

    def __init__(
        self, kernels: Kernels, weights: Weights, layers: range, adapters: Adapters | None = None
    ) -> None:
        self.layout = kernels.layout
        norm, table = head_slots(self.layout, layers)
        self.norm = RmsNorm(kernels, weights[norm.key])
        features = self.layout.size(Axis.VOCAB)
        own = {table.key + ADAPTED: adapters.at(table.parameter)} if adapters else {}
        parameters = {**as_parameters(self.layout, weights, [table]), **own}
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

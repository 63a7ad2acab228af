"""One stage of the decoder, assembled from the blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS
from workers.models.adapters import ADAPTED, Adapters
from workers.models.blocks import (
    Embedding,
    Layer,
    Linear,
    Offsets,
    RmsNorm,
    Rotation,
    Weights,
    times,
)
from workers.models.groups import Repeat, Turn, as_parameters
from workers.specs.layout import Layout, Slot
from workers.specs.tensors import Axis


class _Carry(NamedTuple):
    hidden: jax.Array
    pool: jax.Array
    taps: dict[int, jax.Array]  # The inputs of some layers, for an EAGLE-3 head.


# Layers of the same kind share one trace.
_run_layer = jax.jit(Layer.__call__)


def embedding_of(
    kernels: Kernels, weights: Weights, slots: list[Slot], adapters: Adapters
) -> Embedding | None:
    """For the first stage."""
    if (table := as_parameters(kernels.layout, weights, slots[:1]).get("embedding")) is None:
        return None
    own = adapters.at(slots[0].parameter, lookup=True)
    return Embedding(kernels, table, kernels.layout.size(Axis.HIDDEN), own)


class Decoder(nnx.Module):
    """A stage's layers, with the embedding if they are the first."""

    def __init__(
        self, kernels: Kernels, weights: Weights, layers: range, adapters: Adapters
    ) -> None:
        layout = self.layout = kernels.layout
        self.kernels, self.layers, self.adapters = kernels, layers, nnx.static(adapters)
        slots, groups = layout.slots(layers), layout.layer_groups(layers)
        self.embedding = embedding_of(kernels, weights, slots, adapters)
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
        layer_pages = len(pool) // len(self.layers)

        def run(carry: _Carry, turn: Turn) -> _Carry:
            x, pool, taps = carry
            taps = {tap: jnp.where(tap == turn.number, x, held) for tap, held in taps.items()}
            layer = Layer(self.kernels, turn.weights, config.windows[turn.like])
            page = jnp.int32((turn.number - self.layers.start) * layer_pages)
            x, pool = _run_layer(layer, x, pool, batch, rotation, Offsets(page, turn.first_expert))
            return _Carry(x, pool, taps)

        for repeat in self.groups:
            # Only the taps that lie within a scan are carried through it.
            own = {tap: carry.hidden for tap in config.taps if tap in repeat.group.layers}
            after = repeat(run, carry._replace(taps=own), self.adapters)
            carry = after._replace(taps=carry.taps | after.taps)
        hidden = carry.hidden.astype(dtype)
        taps = {tap_name(tap): held.astype(dtype) for tap, held in carry.taps.items()}
        if config.taps and self.layers.stop == config.num_layers:
            taps = {"taps": jnp.hstack([taps.get(tap_name(tap), hidden) for tap in config.taps])}
        return {"hidden": hidden, **taps}, carry.pool


def tap_name(layer: int) -> str:
    return f"input_of_{layer}"


class Projection(nnx.Module):
    """To logits. Each device computes a range of the vocabulary, then all share."""

    def __init__(
        self, kernels: Kernels, weights: Weights, layers: range, adapters: Adapters | None
    ) -> None:
        self.layout = kernels.layout
        _, table = head_slots(self.layout, layers)
        own = {table.key + ADAPTED: adapters.at(table.parameter)} if adapters else {}
        parameters = {**as_parameters(self.layout, weights, [table]), **own}
        self.linear = Linear(kernels, parameters, table.key, self.layout.size(Axis.VOCAB))

    def __call__(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        logits = self.linear(x, rows)
        if self.layout.tp_size > 1:
            logits = lax.all_gather(logits, TENSOR_AXIS, axis=1, tiled=True)
        config = self.layout.config
        return times(logits[:, : config.vocab_size], config.multipliers.logits)


class Head(nnx.Module):
    def __init__(
        self, kernels: Kernels, weights: Weights, layers: range, adapters: Adapters | None = None
    ) -> None:
        self.norm = RmsNorm(kernels, weights["final_norm"])
        self.projection = Projection(kernels, weights, layers, adapters)

    def __call__(self, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        return self.projection(self.norm(hidden.astype(jnp.float32), rows), rows)


def head_slots(layout: Layout, layers: range) -> list[Slot]:
    """The last stage's final norm, and its own head or else the table that it is tied to."""
    slots = {slot.key: slot for slot in layout.slots(layers)}
    return [slots["final_norm"], slots.get("head") or slots["embedding"]]

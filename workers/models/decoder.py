"""One stage of the decoder, assembled from the blocks."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS
from workers.models.blocks import Embedding, Layer, Linear, RmsNorm, Rotation, Weights
from workers.specs.layout import LayerGroup
from workers.specs.weights import Axis

_Carry = tuple[jax.Array, jax.Array]  # The hidden state and the KV pool.

# Layers of the same kind share one trace.
_run_layer = jax.jit(Layer.__call__)


class Repeat(nnx.Module):
    """A group of layers, run once or, if its weights are stacked, under `lax.scan`."""

    def __init__(self, kernels: Kernels, weights: Weights, group: LayerGroup) -> None:
        windows = kernels.layout.config.windows
        self.repeats = group.repeats
        self.layers = nnx.List(
            Layer(kernels, _of_layer(weights, number), windows[number])
            for number in range(group.first, group.first + group.period)
        )

    def __call__(
        self, carry: _Carry, batch: Batch, rotation: Rotation, first_page: int, layer_pages: int
    ) -> _Carry:
        def once(carry: _Carry, turn: tuple[list[Layer], jax.Array | int]) -> tuple[_Carry, None]:
            layers, repeat = turn
            for n, layer in enumerate(layers):
                # One flat pool with offset page ids: slicing a stacked pool would copy it.
                page = first_page + (repeat * len(layers) + n) * layer_pages
                carry = _run_layer(layer, *carry, batch, rotation, jnp.int32(page))
            return carry, None

        if self.repeats == 1:
            return once(carry, (list(self.layers), 0))[0]
        return lax.scan(once, carry, (list(self.layers), jnp.arange(self.repeats)))[0]


class Decoder(nnx.Module):
    """A stage's layers, with the embedding if they are the first."""

    def __init__(self, kernels: Kernels, weights: Weights, layers: range) -> None:
        self.layout, self.layers = kernels.layout, layers
        self.embedding = Embedding(kernels, weights["embedding"]) if layers.start == 0 else None
        groups = self.layout.layer_groups(layers)
        self.groups = nnx.List(Repeat(kernels, weights, group) for group in groups)

    def __call__(
        self, inputs: dict[str, jax.Array], pool: jax.Array, batch: Batch
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Takes the previous stage's tensors, and gives the next stage's and the updated pool."""
        x = inputs["hidden"] if self.embedding is None else self.embedding(batch.token_ids)
        carry = (x.astype(jnp.float32), pool)
        rotation = Rotation.at(batch.positions, self.layout)
        layer_pages, done = len(pool) // len(self.layers), 0
        for group in self.groups:
            carry = group(carry, batch, rotation, done * layer_pages, layer_pages)
            done += group.repeats * len(group.layers)
        return {"hidden": carry[0].astype(self.layout.dtype)}, carry[1]


class Head(nnx.Module):
    """Hidden states to logits. Each device computes a range of the vocabulary, then all share."""

    def __init__(self, kernels: Kernels, weights: Weights) -> None:
        self.layout = kernels.layout
        self.norm = RmsNorm(kernels, weights["final_norm"])
        table = "head" if "head" in weights else "embedding"
        self.projection = Linear(kernels, weights, table, self.layout.size(Axis.VOCAB))

    def __call__(self, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        logits = self.projection(self.norm(hidden.astype(jnp.float32), rows), rows)
        if self.layout.width > 1:
            logits = lax.all_gather(logits, TENSOR_AXIS, axis=1, tiled=True)
        return logits[:, : self.layout.config.vocab_size]


def _of_layer(weights: Weights, number: int) -> Weights:
    prefix = f"{number}."
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}

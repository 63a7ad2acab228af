"""The per-layer embedding (PLE): adds what a table holds for a token's n-grams to every stream."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.checkpoint.reader import STORED_DTYPES
from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.recurrent import convolve
from workers.loading.device_arrays import TENSOR_AXIS
from workers.models.blocks import Block, LayerStep
from workers.specs.layout import Layout
from workers.specs.tables import NgramSpec, table_key

_LEAST_SCORE = 1e-6


class NgramEmbedding(Block):
    """The n-gram embedding. Unlike other blocks, it takes and gives the residual streams."""

    spec: NgramSpec

    @staticmethod
    def prepare(
        spec: NgramSpec, layout: Layout, weights: Weights, inputs: Tensors, batch: Batch
    ) -> Array:
        """The rows of all of the stage's tables, as stored: [tables, T, heads * width]."""
        keys = [key for key in map(table_key, layout.layers) if key in inputs]
        if layout.tables_on_disk:
            return jnp.stack([inputs[key] for key in keys])
        return jnp.stack([_take_rows(layout, spec, weights[key], inputs[key]) for key in keys])

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        batch, depth, (count, _, hidden) = step.batch, step.depths["table_tail"], x.shape
        bits, rows = step.prepared["embedding"][depth], batch.num_tokens
        found = lax.bitcast_convert_type(bits, STORED_DTYPES[self.spec.dtype]).astype(jnp.float32)
        found = found * self.weights["table_scale"] if "table_scale" in self.weights else found
        projected = lax.optimization_barrier(self.linear("table_kv", found, rows))
        projected = projected.reshape(count, -1, hidden)
        keys, value = self.norm("table_key_norm", projected[:, :-1], rows), projected[:, -1:]
        queries = self.norm("table_query_norm", x, rows)
        scores = (keys * queries).sum(axis=-1, keepdims=True) / hidden**0.5
        softened = jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), _LEAST_SCORE))
        gated = jax.nn.sigmoid(softened) * value
        normed = self.norm("table_conv_norm", gated, rows).reshape(count, -1)
        taps = self.weights["table_taps"].reshape(-1, self.spec.taps)
        first = depth * self.scope.limits.state_slots
        nearby, tails = convolve(normed, taps, self.spec.order, caches["table_tail"], batch, first)
        return x + gated + jax.nn.silu(nearby).reshape(x.shape), {"table_tail": tails}


def _take_rows(layout: Layout, spec: NgramSpec, table: Array, ids: Array) -> Array:
    """Rows of a table that is on the devices: the same bits that the host would read."""
    rows = table[ids % len(table)][..., : spec.width]
    if layout.tp_size > 1:
        here = ids // len(table) == lax.axis_index(TENSOR_AXIS)
        own = jnp.where(here[..., None], rows, 0).astype(jnp.uint32)
        rows = lax.psum(own, TENSOR_AXIS).astype(table.dtype)
    return rows.reshape(len(ids), -1)

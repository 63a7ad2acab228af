"""The per-layer embedding (PLE): adds what a table holds for a token's n-grams to every stream."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.checkpoint.headers import STORED_DTYPES
from workers.kernels.batch import Batch
from workers.kernels.plain import Kernels
from workers.kernels.recurrent import convolve
from workers.loading.placement import TENSOR_AXIS
from workers.models.blocks import Linear, Parameters
from workers.models.hybrid.streams import CentredNorm, hybrid_of
from workers.specs.layout import Layout

_LEAST_SCORE = 1e-6


def take_table_rows(layout: Layout, table: jax.Array, ids: jax.Array) -> jax.Array:
    """From a table that is on the devices, the same bits that the host would read from disk."""
    assert layout.config.tables is not None
    rows = table[ids % len(table)][..., : layout.config.tables.width]
    if layout.tp_size > 1:
        here = ids // len(table) == lax.axis_index(TENSOR_AXIS)
        own = jnp.where(here[..., None], rows, 0).astype(jnp.uint32)
        rows = lax.psum(own, TENSOR_AXIS).astype(table.dtype)
    return rows.reshape(len(ids), -1)


class TableBlock(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters) -> None:
        hybrid = hybrid_of(kernels)
        assert hybrid.tables is not None
        self.tables = hybrid.tables
        features = (hybrid.streams + 1) * kernels.layout.config.hidden_size
        self.kv = Linear(kernels, weights, "table_kv", features)
        self.scale = nnx.Param(weights["table_scale"]) if self.tables.is_fp8 else None
        self.key_norm, self.query_norm, self.conv_norm = (
            CentredNorm(kernels, weights[f"table_{kind}_norm"]) for kind in ("key", "query", "conv")
        )
        self.taps = nnx.Param(weights["table_taps"])

    def __call__(
        self, streams: jax.Array, bits: jax.Array, tails: jax.Array, batch: Batch, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`bits` is [T, heads * width], as stored."""
        rows, (count, _, hidden) = batch.num_tokens, streams.shape
        found = lax.bitcast_convert_type(bits, STORED_DTYPES[self.tables.dtype]).astype(jnp.float32)
        found = found if self.scale is None else found * self.scale[...]
        projected = lax.optimization_barrier(self.kv(found, rows)).reshape(count, -1, hidden)
        keys, value = self.key_norm(projected[:, :-1], rows), projected[:, -1:]
        scores = (keys * self.query_norm(streams, rows)).sum(axis=-1, keepdims=True) / hidden**0.5
        softened = jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), _LEAST_SCORE))
        gated = jax.nn.sigmoid(softened) * value
        normed = self.conv_norm(gated, rows).reshape(count, -1)
        taps = self.taps[...].reshape(-1, self.tables.taps)
        nearby, tails = convolve(normed, taps, self.tables.order, tails, batch, first)
        return streams + gated + jax.nn.silu(nearby).reshape(streams.shape), tails

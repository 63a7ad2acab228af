"""Attention to the blocks of tokens that an indexer picks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Tensors
from workers.kernels.plain import FP8_MAX
from workers.kernels.recurrent import convolve
from workers.kernels.sparse_attention import Paged, attend_sparsely
from workers.models.blocks import Block, LayerStep, rotation
from workers.specs.mixers import SparseAttentionSpec


class SparseAttention(Block):
    """Sparse attention. Every device has the whole index, and so picks the same blocks."""

    spec: SparseAttentionSpec

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        sharding, limits, batch = self.kernels.sharding, self.scope.limits, step.batch
        rows, count, size = batch.num_tokens, len(x), self.spec.head_dim
        heads, kv_heads = sharding.heads(self.spec.queries), sharding.heads(self.spec.keys)
        # As in `Attention`, the barrier keeps a TPU from copying the weight.
        qkv = lax.optimization_barrier(self.linear("qkv", x, rows)).reshape(count, -1, size)
        gated, keys, values = jnp.split(qkv, [2 * heads, 2 * heads + kv_heads], 1)
        queries = self.norm("q_norm", gated[:, ::2], rows, size)
        queries = self._rotate(queries, batch.positions) * size**-0.5
        keys = self._rotate(self.norm("k_norm", keys, rows, size), batch.positions)
        stored = jnp.concatenate([keys, values], axis=1).reshape(count, -1)
        stored = stored.clip(-FP8_MAX, FP8_MAX) if sharding.kv_is_fp8 else stored
        first_page = step.depths["kv"] * limits.pool_pages
        kv = Paged(caches["kv"], sharding.kv_item, first_page, limits.page_size)
        kv = kv.written(batch, stored)

        probes, index, tails = self._index(x, caches, step)
        queries = queries.reshape(count, kv_heads, -1, size).astype(sharding.dtype)
        mixed = attend_sparsely(queries, probes, kv, index, batch, self.spec.indexer)
        mixed = mixed.reshape(count, -1) * jax.nn.sigmoid(gated[:, 1::2]).reshape(count, -1)
        updated = {"kv": kv.array, "index": index.array, "index_tail": tails}
        return self.linear("out", mixed, rows, partial=True), updated

    def _index(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Paged, Array]:
        """The probes, the index and its tails. A block's key is the mean of its tokens' keys."""
        indexer, dtype = self.spec.indexer, self.kernels.sharding.dtype
        limits, batch, depth = self.scope.limits, step.batch, step.depths["index"]
        rows, ratio = batch.num_tokens, indexer.ratio
        projected = lax.optimization_barrier(self.linear("index", x, rows))
        projected = projected.reshape(len(x), -1, indexer.head_dim)
        probes = self.norm("index_q_norm", projected[:, :-1], rows, indexer.head_dim)
        probes = self._rotate(probes, batch.positions)
        taps = jnp.full((1, ratio), 1 / ratio)
        means, tails = convolve(
            projected[:, -1], taps, 1, caches["index_tail"], batch, depth * limits.state_slots
        )
        keys = self.norm("index_k_norm", means, rows, indexer.head_dim)
        keys = self._rotate(keys[:, None], batch.positions - ratio + 1)
        index = Paged(caches["index"], dtype, depth * limits.pool_pages, limits.page_size, ratio)
        return probes.astype(dtype), index.written(batch, keys[:, 0]), tails

    def _rotate(self, x: Array, positions: Array) -> Array:
        """Rotates only the first features of each head in [T, heads, size]."""
        rope = self.spec.rope
        cos, sin = (each[:, None] for each in rotation(rope, positions))
        a, b, rest = jnp.split(x, [len(rope.frequencies), 2 * len(rope.frequencies)], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

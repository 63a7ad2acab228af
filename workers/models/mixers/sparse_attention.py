"""Attention to the blocks of tokens that an indexer picks."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Tensors
from workers.kernels.plain import FP8_MAX
from workers.kernels.recurrent import convolve
from workers.kernels.sparse_attention import Paged, attend_sparsely
from workers.models.blocks import Block, LayerStep, Linear, Parameters, RmsNorm, Scope
from workers.specs.mixers import SparseAttentionSpec


class SparseAttention(Block):
    """Sparse attention. Every device has the whole index, and so picks the same blocks."""

    def __init__(self, scope: Scope, spec: SparseAttentionSpec, weights: Parameters) -> None:
        kernels, indexer = scope.kernels, spec.indexer
        self.scope = scope
        self.spec = spec
        self.heads = kernels.sharding.heads(spec.queries)
        self.kv_heads = kernels.sharding.heads(spec.keys)
        self.qkv = Linear(kernels, weights, "qkv", 2 * (self.heads + self.kv_heads) * spec.head_dim)
        self.index = Linear(kernels, weights, "index", (indexer.heads + 1) * indexer.head_dim)
        self.q_norm = RmsNorm(scope, weights["q_norm"], spec.head_dim)
        self.k_norm = RmsNorm(scope, weights["k_norm"], spec.head_dim)
        self.index_q_norm = RmsNorm(scope, weights["index_q_norm"], indexer.head_dim)
        self.index_k_norm = RmsNorm(scope, weights["index_k_norm"], indexer.head_dim)
        self.out = Linear(kernels, weights, "out", scope.hidden_size, partial=True)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        sharding, limits, batch = self.scope.kernels.sharding, self.scope.limits, step.batch
        rows, count, size = batch.num_tokens, len(x), self.spec.head_dim
        # As in `Attention`, the barrier keeps a TPU from copying the weight.
        qkv = lax.optimization_barrier(self.qkv(x, rows)).reshape(count, -1, size)
        gated, keys, values = jnp.split(qkv, [2 * self.heads, 2 * self.heads + self.kv_heads], 1)
        queries = self._rotate(self.q_norm(gated[:, ::2], rows), batch.positions) * size**-0.5
        keys = self._rotate(self.k_norm(keys, rows), batch.positions)
        stored = jnp.concatenate([keys, values], axis=1).reshape(count, -1)
        stored = stored.clip(-FP8_MAX, FP8_MAX) if sharding.kv_is_fp8 else stored
        first_page = step.depths["kv"] * limits.num_pages
        kv = Paged(caches["kv"], sharding.kv_item, first_page, limits.page_size).written(
            batch, stored
        )

        probes, index, tails = self._index(x, caches, step)
        queries = queries.reshape(count, self.kv_heads, -1, size).astype(sharding.dtype)
        mixed = attend_sparsely(queries, probes, kv, index, batch, self.spec.indexer)
        mixed = mixed.reshape(count, -1) * jax.nn.sigmoid(gated[:, 1::2]).reshape(count, -1)
        updated = {"kv": kv.array, "index": index.array, "index_tail": tails}
        return self.out(mixed, rows), updated

    def _index(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Paged, Array]:
        """The probes, the index and its tails. A block's key is the mean of its tokens' keys."""
        indexer, dtype = self.spec.indexer, self.scope.kernels.sharding.dtype
        limits, batch, depth = self.scope.limits, step.batch, step.depths["index"]
        rows, ratio = batch.num_tokens, indexer.ratio
        projected = lax.optimization_barrier(self.index(x, rows))
        projected = projected.reshape(len(x), -1, indexer.head_dim)
        probes = self._rotate(self.index_q_norm(projected[:, :-1], rows), batch.positions)
        taps = jnp.full((1, ratio), 1 / ratio)
        means, tails = convolve(
            projected[:, -1], taps, 1, caches["index_tail"], batch, depth * limits.state_slots
        )
        keys = self._rotate(self.index_k_norm(means, rows)[:, None], batch.positions - ratio + 1)
        index = Paged(caches["index"], dtype, depth * limits.num_pages, limits.page_size, ratio)
        return probes.astype(dtype), index.written(batch, keys[:, 0]), tails

    def _rotate(self, x: Array, positions: Array) -> Array:
        """Rotates only the first features of each head in [T, heads, size]."""
        rope = self.spec.rope
        angles = positions[:, None, None] * jnp.array(rope.frequencies, jnp.float32)
        cos, sin = jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude
        a, b, rest = jnp.split(x, [len(rope.frequencies), 2 * len(rope.frequencies)], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

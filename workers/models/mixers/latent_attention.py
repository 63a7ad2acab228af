"""Multi-head latent attention, and the indexer that may pick its tokens."""

import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.sparse_attention import Paged, choose_tokens
from workers.models.blocks import Block, LayerStep, Linear, rotation
from workers.specs.layout import Layout
from workers.specs.mixers import Indexer, LatentAttentionSpec

_EPS = 1e-6  # Of the inner norms, as in transformers. vLLM gives them the config's.


class LatentAttention(Block):
    spec: LatentAttentionSpec

    @staticmethod
    def prepare(
        spec: LatentAttentionSpec, layout: Layout, weights: Weights, inputs: Tensors, batch: Batch
    ) -> tuple[Array, Array]:
        return rotation(spec.rope, batch.positions)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        spec, kernels, rows = self.spec, self.kernels, step.batch.num_tokens
        size, (cos, sin) = spec.latent_size, step.prepared["mixer"]
        # As in `Attention`, the barriers keep a TPU from copying the weights.
        projected = lax.optimization_barrier(self.linear("latents", x, rows))
        latent, key, query = jnp.split(projected, [size, size + spec.rope_dim], axis=1)
        query = self.norm("q_norm", query, rows, spec.query_rank, _EPS) if spec.query_rank else x
        queries = lax.optimization_barrier(self.linear("q", query, rows))
        queries = queries.reshape(len(x), -1, spec.nope_dim + spec.rope_dim)
        heads, pairs = queries.shape[1], spec.rope_pairs
        queries = kernels.rotate(queries, cos, sin, heads, rows, spec.nope_dim, pairs)
        # Trained weights of this norm are so small that fp8 would lose the latents. So there they
        # are applied to what meets the cache instead.
        weight = self.weights["kv_norm"] if kernels.sharding.kv_is_fp8 else None
        latent = self.norm("kv_norm" if weight is None else "", latent, rows, size, _EPS)
        entries = jnp.hstack([latent, key])
        entries = kernels.rotate(entries[:, None], cos, sin, 1, rows, size, pairs)[:, 0]

        updated = {}
        if spec.indexer and not spec.shares_choices:
            updated = self._index(spec.indexer, x, query, caches["index"], step)
        expansion, limits = Linear(kernels, self.weights, "kv"), self.scope.limits
        first_page = step.depths["latent"] * limits.pool_pages
        absorbed = expansion.by_head(queries, slice(spec.nope_dim), rows, transposed=True)
        mixed, updated["latent"] = kernels.latent_attention(
            (absorbed if weight is None else absorbed * weight, queries),
            entries,
            Paged(caches["latent"], kernels.sharding.kv_item, first_page, limits.page_size),
            step.batch,
            (caches | updated).get("choices"),
            spec.score_scale,
        )
        mixed = mixed if weight is None else mixed * weight
        values = expansion.by_head(mixed, slice(spec.nope_dim, None), rows)
        return self.linear("out", values.reshape(len(x), -1), rows, partial=True), updated

    def _index(
        self, indexer: Indexer, x: Array, query: Array, index: Array, step: LayerStep
    ) -> Tensors:
        """The index with the step's keys in it, and each token's choices."""
        batch, limits, dtype = step.batch, self.scope.limits, self.kernels.sharding.dtype
        rows, (cos, sin) = batch.num_tokens, step.prepared["mixer"]
        key, (weight, bias) = (
            self.linear("index_k", x, rows),
            jnp.split(self.weights["index_norm"], 2),
        )
        key -= key.mean(axis=1, keepdims=True)
        key = self.kernels.rms_norm(key, weight, indexer.head_dim, _EPS, rows) + bias
        probes = lax.optimization_barrier(self.linear("index_q", query, rows))
        both = jnp.hstack([key, probes]).reshape(len(x), -1, indexer.head_dim)
        both = self.kernels.rotate(both, cos, sin, both.shape[1], rows, 0, self.spec.indexer_pairs)
        keys = Paged(index, dtype, step.depths["index"] * limits.pool_pages, limits.page_size)
        keys = keys.written(batch, both[:, 0])
        shares = self.linear("index_shares", x, rows)
        choices = choose_tokens(both[:, 1:].astype(dtype), shares, keys, batch, indexer)
        return {"index": keys.array, "choices": choices}

"""Grouped-query attention over the paged KV cache."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from workers.kernels.batch import Batch, Tensors, Weights
from workers.models.blocks import Block, LayerStep, Parameters
from workers.specs.backends import PagedHeads
from workers.specs.layout import Layout
from workers.specs.mixers import AttentionSpec


class KvScales(nnx.Module):
    """Fits keys and values to an fp8 cache. Queries and results undo it, so no kernel knows."""

    def __init__(self, heads: PagedHeads, weights: Parameters) -> None:
        self.group = heads.query_heads // heads.kv_heads
        keys = weights["k_scale"]
        # [KV heads, 1]. Those of padding heads are zero.
        self.keys, self.values = (
            nnx.Param(jnp.where(scales > 0, scales, 1)[:: heads.head_dim, None])
            for scales in (keys, weights.get("v_scale", keys))
        )

    def before(self, qkv: Array) -> Array:
        keys, values = self.keys[...], self.values[...]
        return qkv * jnp.concatenate([keys.repeat(self.group, axis=0), 1 / keys, 1 / values])

    def after(self, mixed: Array) -> Array:
        return mixed * self.values[...].repeat(self.group, axis=0)


class Attention(Block):
    spec: AttentionSpec

    @staticmethod
    def prepare(
        spec: AttentionSpec, layout: Layout, weights: Weights, inputs: Tensors, batch: Batch
    ) -> tuple[Array, Array]:
        """The rotary embedding's cosines and sines, each [T, head_dim / 2]."""
        rope = spec.rope
        padding = [0.0] * (layout.sharding.head_dim(spec.keys) // 2 - len(rope.frequencies))
        angles = batch.positions[:, None] * jnp.array([*rope.frequencies, *padding], jnp.float32)
        return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        kernels, rows = self.kernels, step.batch.num_tokens
        heads = self.spec.paged_heads(kernels.sharding)
        rotated = heads.query_heads + heads.kv_heads
        # Without the barrier, the TPU compiler moves the reshape onto the weight, and then copies
        # the weight out of its stack in every layer.
        qkv = lax.optimization_barrier(self.linear("qkv", x, rows))
        qkv = qkv.reshape(len(x), -1, heads.head_dim)
        if self.spec.qk_norm:
            q, k, v = jnp.split(qkv, [heads.query_heads, rotated], 1)
            q = self.norm("q_norm", q, rows, self.spec.head_dim)
            k = self.norm("k_norm", k, rows, self.spec.head_dim)
            qkv = jnp.concatenate([q, k, v], axis=1)
        cos, sin = step.prepared["mixer"]
        qkv = kernels.rotate(qkv, cos, sin, rotated, rows)
        is_scaled = kernels.sharding.kv_is_fp8 and self.spec.kv_scales
        scales = KvScales(heads, self.weights) if is_scaled else None
        qkv = scales.before(qkv) if scales else qkv
        first_page = step.depths["pool"] * (self.scope.limits.num_pages * heads.pages_per_id)
        mixed, pool = kernels.attention(qkv, caches["pool"], step.batch, first_page, self.spec)
        mixed = scales.after(mixed) if scales else mixed
        return self.linear("out", mixed.reshape(len(x), -1), rows, partial=True), {"pool": pool}

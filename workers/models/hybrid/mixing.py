"""The two ways in which a layer mixes tokens: a gated delta net, and sparse indexed attention."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch
from workers.kernels.plain import FP8_MAX, Kernels
from workers.kernels.recurrent import convolve, delta_rule
from workers.kernels.sparse_attention import Paged, attend_sparsely
from workers.models.blocks import Linear, Parameters
from workers.models.hybrid.streams import CentredNorm, hybrid_of
from workers.specs.hybrid_weights import attention_heads
from workers.specs.tensors import Axis

Caches = dict[str, jax.Array]

_L2_EPS = 1e-6


class Origins(NamedTuple):
    """The pages and slots that come before a layer's, in the caches of its kind."""

    page: jax.Array
    slot: jax.Array


class DeltaNet(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters) -> None:
        layout, net = kernels.layout, hybrid_of(kernels).delta_net
        self.kernels, self.sizes = kernels, tuple(map(layout.size, net.qkv))
        self.qkvz = Linear(kernels, weights, "qkvz", sum(self.sizes) + self.sizes[2])
        self.rates = Linear(kernels, weights, "rates", 2 * layout.heads(net.values))
        self.taps, self.decay = nnx.Param(weights["taps"]), nnx.Param(weights["decay"])
        self.norm = nnx.Param(weights["value_norm"])
        self.out = Linear(kernels, weights, "out", layout.size(Axis.HIDDEN), partial=True)

    def __call__(
        self, x: jax.Array, caches: Caches, batch: Batch, origins: Origins
    ) -> tuple[jax.Array, Caches]:
        net, rows = hybrid_of(self.kernels).delta_net, batch.num_tokens
        qkv, gate = jnp.split(self.qkvz(x, rows), [sum(self.sizes)], axis=1)
        taps = self.taps[...].reshape(-1, net.taps)
        qkv, tails = convolve(qkv, taps, 1, caches["delta_tail"], batch, origins.slot)
        parts = jnp.split(jax.nn.silu(qkv), np.cumsum(self.sizes[:2]), axis=1)
        queries, keys, values = (
            part.reshape(len(x), -1, heads.each) for part, heads in zip(parts, net.qkv, strict=True)
        )
        rates, steps = jnp.split(self.rates(x, rows), 2, axis=1)
        log_strength, step_bias = jnp.split(self.decay[...], 2)
        decays = -jnp.exp(log_strength) * jax.nn.softplus(steps + step_bias)
        queries = _unit(queries) * net.keys.each**-0.5
        inputs = (queries, _unit(keys), values, decays, jax.nn.sigmoid(rates))
        mixed, states = delta_rule(inputs, caches["delta"], batch, origins.slot)
        mixed = self.kernels.rms_norm(mixed, self.norm[...], net.values.each, rows)
        gate = jax.nn.sigmoid(gate) if net.gate == "sigmoid" else jax.nn.silu(gate)
        result = self.out(mixed.reshape(len(x), -1) * gate, rows)
        return result, caches | {"delta": states, "delta_tail": tails}


def _unit(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _L2_EPS)


class SparseAttention(nnx.Module):
    """Every device has the whole index, and so picks the same blocks for its own heads."""

    def __init__(self, kernels: Kernels, weights: Parameters, page_size: int) -> None:
        layout, indexer = kernels.layout, hybrid_of(kernels).indexer
        self.kernels, self.page_size = kernels, page_size
        self.heads, self.kv_heads = map(layout.heads, attention_heads(layout.config))
        features = 2 * (self.heads + self.kv_heads) * layout.config.head_dim
        self.qkv = Linear(kernels, weights, "qkv", features)
        self.index = Linear(kernels, weights, "index", (indexer.heads + 1) * indexer.head_dim)
        self.q_norm, self.k_norm, self.index_q_norm, self.index_k_norm = (
            CentredNorm(kernels, weights[f"{name}_norm"])
            for name in ("q", "k", "index_q", "index_k")
        )
        self.out = Linear(kernels, weights, "out", layout.size(Axis.HIDDEN), partial=True)

    def __call__(
        self, x: jax.Array, caches: Caches, batch: Batch, origins: Origins
    ) -> tuple[jax.Array, Caches]:
        layout, rows, count = self.kernels.layout, batch.num_tokens, len(x)
        size = layout.config.head_dim
        # As in `Attention`, the barrier keeps a TPU from copying the weight.
        qkv = lax.optimization_barrier(self.qkv(x, rows)).reshape(count, -1, size)
        gated, keys, values = jnp.split(qkv, [2 * self.heads, 2 * self.heads + self.kv_heads], 1)
        queries = self._rotate(self.q_norm(gated[:, ::2], rows), batch.positions) * size**-0.5
        keys = self._rotate(self.k_norm(keys, rows), batch.positions)
        stored = jnp.concatenate([keys, values], axis=1).reshape(count, -1)
        stored = stored.clip(-FP8_MAX, FP8_MAX) if layout.kv_is_fp8 else stored
        kv = Paged(caches["kv"], layout.kv_item, origins.page, self.page_size).written(
            batch, stored
        )

        probes, index, tails = self._index(x, caches, batch, origins)
        queries = queries.reshape(count, self.kv_heads, -1, size).astype(layout.dtype)
        mixed = attend_sparsely(queries, probes, kv, index, batch, hybrid_of(self.kernels).indexer)
        mixed = mixed.reshape(count, -1) * jax.nn.sigmoid(gated[:, 1::2]).reshape(count, -1)
        updated = {"kv": kv.array, "index": index.array, "index_tail": tails}
        return self.out(mixed, rows), caches | updated

    def _index(
        self, x: jax.Array, caches: Caches, batch: Batch, origins: Origins
    ) -> tuple[jax.Array, Paged, jax.Array]:
        """A block's key is the mean of its tokens', at the position of the first."""
        indexer, dtype = hybrid_of(self.kernels).indexer, self.kernels.layout.dtype
        rows, ratio = batch.num_tokens, indexer.ratio
        projected = lax.optimization_barrier(self.index(x, rows))
        projected = projected.reshape(len(x), -1, indexer.head_dim)
        probes = self._rotate(self.index_q_norm(projected[:, :-1], rows), batch.positions)
        taps = jnp.full((1, ratio), 1 / ratio)
        means, tails = convolve(
            projected[:, -1], taps, 1, caches["index_tail"], batch, origins.slot
        )
        keys = self._rotate(self.index_k_norm(means, rows)[:, None], batch.positions - ratio + 1)
        index = Paged(caches["index"], dtype, origins.page, self.page_size, ratio)
        return probes.astype(dtype), index.written(batch, keys[:, 0]), tails

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Only the first features of each head in [T, heads, size]."""
        rope = self.kernels.layout.config.rope
        angles = positions[:, None, None] * jnp.array(rope.frequencies, jnp.float32)
        cos, sin = jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude
        a, b, rest = jnp.split(x, [len(rope.frequencies), 2 * len(rope.frequencies)], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

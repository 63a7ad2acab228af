"""The kernel interface, in plain JAX. It serves GPUs, and is the reference for the fast kernels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels import low_rank, plain_attention, plain_experts, plain_sampling
from workers.kernels.batch import Batch, Routes, Samples
from workers.kernels.low_rank import LowRank
from workers.kernels.matrix import Matrix
from workers.specs.layers import Activation, ExpertsSpec
from workers.specs.mixers import AttentionSpec
from workers.specs.tensors import Sharding

MANTISSA_BITS = {"bfloat16": 7, "float32": 23}
FP8_MAX = 448.0


@dataclass(frozen=True)
class Kernels:
    """Operations on one device's part of the arrays.

    Activations are float32, and are rounded to the model's dtype where they enter a product.
    `rows` is a [1] array: only that many leading rows matter, and the rest of a result may hold
    anything, including NaN.
    """

    sharding: Sharding

    @property
    def name(self) -> str:
        return "plain JAX"

    def matmul(self, x: Array, weight: Matrix, features: int, rows: Array) -> Array:
        """[T, inputs] -> [T, features]"""
        weight = weight if weight.depth is None else weight.at(weight.depth)
        return weight.multiply(x, self.sharding.dtype)

    def take_rows(self, weight: Matrix, ids: Array, inputs: int) -> Array:
        """The rows `ids` of a matrix, as [len(ids), inputs]."""
        return weight.dequantize(weight.values[ids].astype(jnp.float32), ids)

    def shrink(self, x: Array, adapters: LowRank, rows: Array) -> Array:
        """[T, inputs] -> [T, parts * rank], each row by its adapter's first factor."""
        return low_rank.shrink(x, adapters, self.sharding.dtype)

    def expand(self, thin: Array, y: Array, adapters: LowRank, rows: Array) -> Array:
        """Adds what the second factor makes of `shrink`'s result to [T, outputs]."""
        return low_rank.expand(thin, y, adapters, self.sharding.dtype)

    def route(self, logits: Array, spec: ExpertsSpec, first: Array, rows: Array) -> Routes:
        """Picks each token's experts by [T, all experts]. This device has those from `first` on."""
        return plain_experts.route(logits, spec, first, self.sharding.experts(spec.count), rows)

    def dispatch(self, x: Array, routes: Routes) -> Array:
        """[T, features] -> [T * K, features]"""
        return x[routes.tokens]

    def grouped_matmul(
        self, x: Array, weight: Matrix, features: int, routes: Routes, base: Array
    ) -> Array:
        """[T * K, inputs] -> [T * K, features], each row by its expert's matrix.

        The layer's experts begin at `base` of the stack, which may hold other layers' too.
        """

        def multiply(tile: Array, expert: Array) -> Array:
            return self.matmul(tile, weight.at(base + expert), features, jnp.array([len(tile)]))

        return plain_experts.by_group(multiply, x, routes.sizes, features)

    def combine(self, y: Array, routes: Routes, rows: Array) -> Array:
        """[T * K, features] -> [T, features]: each token's rows, gated and added up."""
        return plain_experts.combine(y, routes)

    def rms_norm(self, x: Array, weight: Array, size: int, eps: float, rows: Array) -> Array:
        """Normalizes the last axis, of which `size` features are not padding."""
        mean_square = jnp.square(x).sum(axis=-1, keepdims=True) / size
        return x * lax.rsqrt(mean_square + eps) * weight

    def glu(self, gate_up: Array, activation: Activation, rows: Array) -> Array:
        """[T, 2 * features] -> [T, features]: the activated first half, times the second."""
        gate, up = jnp.split(gate_up, 2, axis=-1)
        gated: Array = (jax.nn.silu(gate) if activation == "silu" else jax.nn.gelu(gate)) * up
        return gated

    def rotate(self, qkv: Array, cos: Array, sin: Array, heads: int, rows: Array) -> Array:
        """Rotates the first `heads` of [T, all heads, head_dim] by [T, head_dim / 2] angles."""
        turned, values = jnp.split(qkv, [heads], axis=1)
        a, b = jnp.split(turned, 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        return jnp.concatenate([turned, values], axis=1)

    def add(
        self, a: Array, b: Array, rows: Array, rounded: bool = False, scale: float = 1.0
    ) -> Array:
        """`a + b * scale`, which if `rounded` has only the precision of the model's dtype."""
        total = a + (b if scale == 1 else b * scale)
        # XLA may drop a cast, but not this.
        bits = MANTISSA_BITS[self.sharding.dtype]
        return lax.reduce_precision(total, 8, bits) if rounded else total

    def attention(
        self,
        qkv: Array,
        pool: Array,
        batch: Batch,
        first_page: Array,
        spec: AttentionSpec,
    ) -> tuple[Array, Array]:
        """Stores the new keys and values, then attends: [T, query heads, head_dim], and the pool.

        The layer's pages begin at `first_page` of the pool. An fp8 pool holds keys and values as
        they come, clipped to its range.
        """
        heads = spec.paged_heads(self.sharding)
        queries, stored = jnp.split(qkv, [heads.query_heads], axis=1)
        if self.sharding.kv_is_fp8:
            stored = stored.clip(-FP8_MAX, FP8_MAX)
        keys, values = jnp.split(stored.astype(self.sharding.kv_item), 2, axis=1)
        queries = queries.astype(self.sharding.dtype)
        parts, mixed = heads.pages_per_id, []
        batch = batch._replace(page_table=batch.page_table * parts) if parts > 1 else batch
        split = (jnp.split(each, parts, axis=1) for each in (queries, keys, values))
        for part, (q, k, v) in enumerate(zip(*split, strict=True)):
            pool = plain_attention.store_kv(pool, k, v, batch, first_page + part)
            mixed.append(self._attend(q, pool, batch, first_page + part, spec))
        return jnp.concatenate(mixed, axis=1), pool

    def sample(self, raw: Array, logits: Array, settings: Array, rows: Array) -> Samples:
        return plain_sampling.sample(raw, logits, settings)

    def _attend(
        self,
        queries: Array,
        pool: Array,
        batch: Batch,
        first_page: Array,
        spec: AttentionSpec,
    ) -> Array:
        item, options = self.sharding.kv_item, (spec.score_scale, spec.cap, spec.window)
        return plain_attention.attend(queries, pool, item, batch, first_page, *options)

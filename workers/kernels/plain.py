"""The kernel interface, in plain JAX. It serves GPUs, and is the reference for the fast kernels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from workers.kernels import plain_attention, plain_sampling
from workers.kernels.batch import Batch, Samples
from workers.specs.layout import Layout

_MANTISSA_BITS = {"bfloat16": 7, "float32": 23}


@dataclass(frozen=True)
class Kernels:
    """Operations on one device's part of the arrays.

    Activations are float32, and are rounded to the model's dtype where they enter a product.
    `rows` is a [1] array: only that many leading rows matter, and the rest of a result may hold
    anything, including NaN.
    """

    layout: Layout

    @property
    def name(self) -> str:
        return "plain JAX"

    def matmul(self, x: jax.Array, weight: jax.Array, features: int, rows: jax.Array) -> jax.Array:
        """[T, inputs] -> [T, features]"""
        # Accelerators multiply float32 at a lower precision unless they are told not to.
        precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
        x = x.astype(weight.dtype)
        return jnp.einsum(
            "ti,fi->tf", x, weight, precision=precision, preferred_element_type=jnp.float32
        )

    def take_rows(self, weight: jax.Array, ids: jax.Array, inputs: int) -> jax.Array:
        """The rows `ids` of a matrix, as [len(ids), inputs]."""
        return weight[ids].astype(jnp.float32)

    def rms_norm(self, x: jax.Array, weight: jax.Array, size: int, rows: jax.Array) -> jax.Array:
        """Normalizes the last axis, of which `size` features are not padding."""
        mean_square = jnp.square(x).sum(axis=-1, keepdims=True) / size
        return x * lax.rsqrt(mean_square + self.layout.config.norm_eps) * weight

    def swiglu(self, gate_up: jax.Array, rows: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        gated: jax.Array = jax.nn.silu(gate) * up
        return gated

    def rotate(self, qkv: jax.Array, cos: jax.Array, sin: jax.Array, rows: jax.Array) -> jax.Array:
        """Rotates the queries and keys in [T, all heads, head_dim] by [T, head_dim / 2] angles."""
        turned, values = jnp.split(qkv, [self.layout.query_heads + self.layout.kv_heads], axis=1)
        a, b = jnp.split(turned, 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        return jnp.concatenate([turned, values], axis=1)

    def add(self, a: jax.Array, b: jax.Array, rows: jax.Array, rounded: bool = False) -> jax.Array:
        """The sum, which if `rounded` has only the precision of the model's dtype."""
        # XLA may drop a cast, but not this.
        bits = _MANTISSA_BITS[self.layout.dtype]
        return lax.reduce_precision(a + b, 8, bits) if rounded else a + b

    def attention(
        self,
        qkv: jax.Array,
        pool: jax.Array,
        batch: Batch,
        first_page: jax.Array,
        window: int | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Stores the new keys and values, then attends: [T, query heads, head_dim], and the pool.

        The layer's pages begin at `first_page` of the pool.
        """
        heads, kv_heads = self.layout.query_heads, self.layout.kv_heads
        queries, keys, values = jnp.split(
            qkv.astype(self.layout.dtype), [heads, heads + kv_heads], axis=1
        )
        pool = plain_attention.store_kv(pool, keys, values, batch, first_page)
        return self._attend(queries, pool, batch, first_page, window), pool

    def sample(
        self, raw: jax.Array, logits: jax.Array, settings: jax.Array, rows: jax.Array
    ) -> Samples:
        return plain_sampling.sample(raw, logits, settings)

    @property
    def score_scale(self) -> float:
        return float(self.layout.config.head_dim**-0.5)

    def _attend(
        self,
        queries: jax.Array,
        pool: jax.Array,
        batch: Batch,
        first_page: jax.Array,
        window: int | None,
    ) -> jax.Array:
        return plain_attention.attend(queries, pool, batch, first_page, self.score_scale, window)

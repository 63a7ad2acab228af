"""The blocks that every architecture is made of.

They run inside `shard_map`, so each sees one device's part of its weights. A layer needs two sums
across devices: one after attention and one after the MLP.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from workers.kernels.batch import Batch, Routes
from workers.kernels.low_rank import LowRank, look_up
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS
from workers.models.adapters import ADAPTED
from workers.specs.layout import Layout
from workers.specs.tensors import Axis

Weights = Mapping[str, jax.Array]
Parameters = Mapping[str, Any]  # By name: a `Matrix`, its adapters, or a vector.


class Offsets(NamedTuple):
    """Where a layer's part begins, in the arrays that layers share."""

    page: jax.Array
    expert: jax.Array


class Rotation(NamedTuple):
    cos: jax.Array  # [T, head_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, layout: Layout) -> "Rotation":
        rope = layout.config.rope
        padding = [0.0] * (layout.head_dim // 2 - len(rope.frequencies))
        angles = positions[:, None] * jnp.array([*rope.frequencies, *padding], jnp.float32)
        return cls(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude)


def times(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else x * factor


def sum_over_devices(x: jax.Array, layout: Layout) -> jax.Array:
    if layout.tp_size == 1:
        return x
    total: jax.Array = lax.psum(x.astype(layout.dtype), TENSOR_AXIS)
    return total.astype(jnp.float32)


class Linear(nnx.Module):
    """Every projection goes through here. With `partial`, each device holds some of the inputs."""

    def __init__(
        self, kernels: Kernels, weights: Parameters, name: str, features: int, partial: bool = False
    ) -> None:
        self.kernels, self.features, self.partial = kernels, features, partial
        self.weight = nnx.data(weights[name])
        self.bias = nnx.Param(weights[f"{name}_bias"]) if f"{name}_bias" in weights else None
        self.adapters = nnx.data(weights.get(name + ADAPTED))

    def __call__(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        y = self.kernels.matmul(x, self.weight, self.features, rows)
        if self.adapters is not None:  # Its result is partial if ours is, so one sum does for both.
            thin = self.kernels.shrink(x, self.adapters, rows)
            y = self.kernels.expand(thin, y, self.adapters, rows)
        if self.partial:
            y = sum_over_devices(y, self.kernels.layout)
        return y if self.bias is None else y + self.bias[...]

    def by_expert(self, x: jax.Array, routes: Routes, base: jax.Array) -> jax.Array:
        return self.kernels.grouped_matmul(x, self.weight, self.features, routes, base)


class RmsNorm(nnx.Module):
    def __init__(self, kernels: Kernels, weight: jax.Array, axis: Axis = Axis.HIDDEN) -> None:
        self.kernels, self.size = kernels, axis.size(kernels.layout.config)
        self.weight = nnx.Param(weight)

    def __call__(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        return self.kernels.rms_norm(x, self.weight[...], self.size, rows)


class Embedding(nnx.Module):
    """Each device holds a range of the vocabulary: `held` rows, or its share of the model's."""

    def __init__(
        self,
        kernels: Kernels,
        table: Matrix,
        features: int,
        adapters: LowRank | None = None,
        held: int | None = None,
    ) -> None:
        self.kernels, self.features = kernels, features
        self.held = held or kernels.layout.size(Axis.VOCAB)
        self.table, self.adapters = nnx.data(table), nnx.data(adapters)

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        layout, held = self.kernels.layout, self.held
        rows = self.kernels.take_rows(self.table, token_ids % held, self.features)
        if self.adapters is not None:
            thin = look_up(token_ids % held, self.adapters)
            rows = self.kernels.expand(thin, rows, self.adapters, jnp.array([len(rows)]))
        if layout.tp_size > 1:
            here = token_ids // held == lax.axis_index(TENSOR_AXIS)
            rows = sum_over_devices(jnp.where(here[:, None], rows, 0), layout)
        return times(rows, layout.config.multipliers.embedding)


class KvScales(nnx.Module):
    """Fits keys and values to an fp8 cache. Queries and results undo it, so no kernel knows."""

    def __init__(self, layout: Layout, weights: Parameters) -> None:
        self.group = layout.query_heads // layout.kv_heads
        keys = weights["k_scale"]
        # [KV heads, 1]. Those of padding heads are zero.
        self.keys, self.values = (
            nnx.Param(jnp.where(scales > 0, scales, 1)[:: layout.head_dim, None])
            for scales in (keys, weights.get("v_scale", keys))
        )

    def before(self, qkv: jax.Array) -> jax.Array:
        keys, values = self.keys[...], self.values[...]
        return qkv * jnp.concatenate([keys.repeat(self.group, axis=0), 1 / keys, 1 / values])

    def after(self, mixed: jax.Array) -> jax.Array:
        return mixed * self.values[...].repeat(self.group, axis=0)


class Attention(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters, window: int | None) -> None:
        layout = kernels.layout
        self.kernels, self.window = kernels, window
        features = layout.size(Axis.QUERY) + 2 * layout.size(Axis.KV)
        self.qkv = Linear(kernels, weights, "qkv", features)
        self.out = Linear(kernels, weights, "out", layout.size(Axis.HIDDEN), partial=True)
        if layout.config.qk_norm:
            self.q_norm = RmsNorm(kernels, weights["q_norm"], Axis.HEAD)
            self.k_norm = RmsNorm(kernels, weights["k_norm"], Axis.HEAD)
        scaled = layout.kv_is_fp8 and "k_scale" in weights
        self.scales = KvScales(layout, weights) if scaled else None

    def __call__(
        self, x: jax.Array, pool: jax.Array, batch: Batch, rotation: Rotation, first_page: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        layout, rows = self.kernels.layout, batch.num_tokens
        # Without the barrier, the TPU compiler moves the reshape onto the weight, and then copies
        # the weight out of its stack in every layer.
        qkv = lax.optimization_barrier(self.qkv(x, rows)).reshape(len(x), -1, layout.head_dim)
        if layout.config.qk_norm:
            q, k, v = jnp.split(qkv, [layout.query_heads, layout.query_heads + layout.kv_heads], 1)
            qkv = jnp.concatenate([self.q_norm(q, rows), self.k_norm(k, rows), v], axis=1)
        qkv = self.kernels.rotate(qkv, rotation.cos, rotation.sin, rows)
        qkv = self.scales.before(qkv) if self.scales else qkv
        mixed, pool = self.kernels.attention(qkv, pool, batch, first_page, self.window)
        mixed = self.scales.after(mixed) if self.scales else mixed
        return self.out(mixed.reshape(len(x), -1), rows), pool


class Mlp(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters) -> None:
        layout = kernels.layout
        self.kernels = kernels
        self.gate_up = Linear(kernels, weights, "gate_up", 2 * layout.size(Axis.MLP))
        self.down = Linear(kernels, weights, "down", layout.size(Axis.HIDDEN), partial=True)

    def __call__(self, x: jax.Array, rows: jax.Array, offsets: Offsets) -> jax.Array:
        return self.down(self.kernels.swiglu(self.gate_up(x, rows), rows), rows)


class ExpertMlps(nnx.Module):
    """Each device has a part of every expert, or some whole ones. Either way its result is partial.

    Every device has all tokens and routes them alike, so no token travels.
    """

    def __init__(self, kernels: Kernels, weights: Parameters, features: int) -> None:
        self.kernels = kernels
        self.gate_up = Linear(kernels, weights, "gate_up", 2 * kernels.layout.size(Axis.EXPERT_MLP))
        self.down = Linear(kernels, weights, "down", features)

    def route(self, logits: jax.Array, rows: jax.Array) -> Routes:
        layout = self.kernels.layout
        spread = layout.expert_parallel and layout.tp_size > 1
        device = lax.axis_index(TENSOR_AXIS) if spread else jnp.int32(0)
        return self.kernels.route(logits, device * layout.experts, rows)

    def __call__(
        self,
        x: jax.Array,
        routes: Routes,
        rows: jax.Array,
        base: jax.Array,
        shared: jax.Array | None = None,  # Another partial result, to go into the same sum.
    ) -> jax.Array:
        kernels = self.kernels
        gate_up = self.gate_up.by_expert(kernels.dispatch(x, routes), routes, base)
        y = self.down.by_expert(kernels.swiglu(gate_up, routes.rows), routes, base)
        y = kernels.combine(y, routes, rows)
        return sum_over_devices(y if shared is None else y + shared, kernels.layout)


class Mixture(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters) -> None:
        self.router = Linear(kernels, weights, "router", kernels.layout.size(Axis.EXPERTS))
        self.experts = ExpertMlps(kernels, weights, kernels.layout.size(Axis.HIDDEN))

    def __call__(self, x: jax.Array, rows: jax.Array, offsets: Offsets) -> jax.Array:
        routes = self.experts.route(self.router(x, rows), rows)
        return self.experts(x, routes, rows, offsets.expert)


class Layer(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters, window: int | None) -> None:
        self.kernels = kernels
        self.attention_norm = RmsNorm(kernels, weights["attention_norm"])
        self.attention = Attention(kernels, weights, window)
        self.mlp_norm = RmsNorm(kernels, weights["mlp_norm"])
        self.mlp = Mixture(kernels, weights) if "router" in weights else Mlp(kernels, weights)

    def __call__(
        self, x: jax.Array, pool: jax.Array, batch: Batch, rotation: Rotation, offsets: Offsets
    ) -> tuple[jax.Array, jax.Array]:
        rows, scale = batch.num_tokens, self.kernels.layout.config.multipliers.residual
        mixed, pool = self.attention(
            self.attention_norm(x, rows), pool, batch, rotation, offsets.page
        )
        x = self.kernels.add(x, mixed, rows, scale=scale)
        update = self.mlp(self.mlp_norm(x, rows), rows, offsets)
        # A stage boundary rounds to the model's dtype, so every layer boundary does the same.
        return self.kernels.add(x, update, rows, rounded=True, scale=scale), pool

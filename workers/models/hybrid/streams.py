"""Hyper-connections: the residual is several streams, from which each block reads a gated mean."""

import jax
import jax.numpy as jnp
from flax import nnx

from workers.kernels.plain import Kernels
from workers.models.blocks import Linear, Parameters
from workers.specs.config import Hybrid


def hybrid_of(kernels: Kernels) -> Hybrid:
    hybrid = kernels.layout.config.hybrid
    assert hybrid is not None
    return hybrid


class CentredNorm(nnx.Module):
    """Its weight is stored less one. It spans the last axis of the input, or the last two."""

    def __init__(self, kernels: Kernels, weight: jax.Array) -> None:
        self.kernels, self.weight = kernels, nnx.Param(weight)

    def __call__(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        size, weight = x.shape[-1], 1 + self.weight[...]
        if len(weight) == size:
            return self.kernels.rms_norm(x, weight, size, rows)
        return self.kernels.rms_norm(x, jnp.ones(size), size, rows) * weight.reshape(-1, size)


class Mixer(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters, name: str) -> None:
        hybrid = hybrid_of(kernels)
        self.norm = CentredNorm(kernels, weights[f"{name}_norm"])
        self.down = Linear(kernels, weights, f"{name}_mix_down", hybrid.mix_rank)
        features = hybrid.streams * kernels.layout.config.hidden_size
        self.up = Linear(kernels, weights, f"{name}_mix_up", features)
        inject = f"{name}_inject"
        self.inject = (
            Linear(kernels, weights, inject, hybrid.streams) if inject in weights else None
        )

    def __call__(self, streams: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """[T, streams, hidden] -> a block's input, and [T, streams, 1] shares of its output."""
        normed, count = self.norm(streams, rows), streams.shape[1]
        flat = normed.reshape(len(streams), -1)
        gates = jax.nn.sigmoid(self.up(jax.nn.silu(self.down(flat, rows) / count), rows))
        shares = self.inject(flat, rows) if self.inject else jnp.zeros(streams.shape[:2])
        mean = (gates.reshape(streams.shape) * normed).mean(axis=1)
        return mean, 2 * jax.nn.sigmoid(shares / count)[..., None]

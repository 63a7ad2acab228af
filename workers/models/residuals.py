"""How a block reads the residual stream, and how its output is added to it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from workers.kernels.plain import MANTISSA_BITS
from workers.models.blocks import Linear, Parameters, RmsNorm, Scope
from workers.specs.layers import HyperConnectionSpec, ResidualSpec


class Residual(nnx.Module):
    """The connection around the block called `name`, for one stream."""

    def __init__(self, scope: Scope, spec: ResidualSpec, weights: Parameters, name: str) -> None:
        self.kernels = scope.kernels
        self.scale = spec.scale
        self.norm = RmsNorm(scope, weights[f"{name}_norm"])
        output_norm = weights.get(f"{name}_output_norm")
        self.output_norm = None if output_norm is None else RmsNorm(scope, output_norm)

    def read(self, x: Array, rows: Array) -> tuple[Array, Any]:
        """The block's input, and whatever `write` needs."""
        return self.norm(x, rows), None

    def write(self, x: Array, output: Array, kept: Any, rows: Array, rounded: bool) -> Array:
        """The new stream, which if `rounded` has only the precision of the model's dtype."""
        output = self.output_norm(output, rows) if self.output_norm else output
        return self.kernels.add(x, output, rows, rounded, self.scale)


class HyperConnection(Residual):
    """The connection for streams of [T, streams, hidden]."""

    def __init__(
        self, scope: Scope, spec: HyperConnectionSpec, weights: Parameters, name: str
    ) -> None:
        super().__init__(scope, spec, weights, name)
        kernels, inject = scope.kernels, f"{name}_inject"
        self.down = Linear(kernels, weights, f"{name}_mix_down", spec.rank)
        self.up = Linear(kernels, weights, f"{name}_mix_up", spec.streams * scope.hidden_size)
        self.inject = Linear(kernels, weights, inject, spec.streams) if inject in weights else None

    def read(self, x: Array, rows: Array) -> tuple[Array, Any]:
        """A gated mean of the streams, and their [T, streams, 1] shares of the block's output."""
        normed, count = self.norm(x, rows), x.shape[1]
        flat = normed.reshape(len(x), -1)
        gates = jax.nn.sigmoid(self.up(jax.nn.silu(self.down(flat, rows) / count), rows))
        shares = self.inject(flat, rows) if self.inject else jnp.zeros(x.shape[:2])
        mean = (gates.reshape(x.shape) * normed).mean(axis=1)
        return mean, 2 * jax.nn.sigmoid(shares / count)[..., None]

    def write(self, x: Array, output: Array, kept: Any, rows: Array, rounded: bool) -> Array:
        x += kept * output[:, None]
        bits = MANTISSA_BITS[self.kernels.sharding.dtype]
        return lax.reduce_precision(x, 8, bits) if rounded else x

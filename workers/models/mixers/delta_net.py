"""The gated delta net."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from workers.kernels.batch import Tensors
from workers.kernels.recurrent import convolve, delta_rule
from workers.models.blocks import Block, LayerStep, Linear, Parameters, RmsNorm, Scope
from workers.specs.layers import NormSpec
from workers.specs.mixers import DeltaNetSpec

_L2_EPS = 1e-6


class DeltaNet(Block):
    def __init__(self, scope: Scope, spec: DeltaNetSpec, weights: Parameters) -> None:
        kernels, sharding = scope.kernels, scope.kernels.sharding
        self.scope = scope
        self.spec = spec
        self.sizes = tuple(map(sharding.size, spec.qkv))
        self.qkvz = Linear(kernels, weights, "qkvz", sum(self.sizes) + self.sizes[2])
        self.rates = Linear(kernels, weights, "rates", 2 * sharding.heads(spec.values))
        self.taps = nnx.Param(weights["taps"])
        self.decay = nnx.Param(weights["decay"])
        plain = replace(scope, norms=NormSpec(scope.norms.eps))  # This norm is never centred.
        self.norm = RmsNorm(plain, weights["value_norm"], spec.values.each)
        self.out = Linear(kernels, weights, "out", scope.hidden_size, partial=True)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        net, batch, rows = self.spec, step.batch, step.batch.num_tokens
        first_slot = step.depths["delta"] * self.scope.limits.state_slots
        qkv, gate = jnp.split(self.qkvz(x, rows), [sum(self.sizes)], axis=1)
        taps = self.taps[...].reshape(-1, net.taps)
        qkv, tails = convolve(qkv, taps, 1, caches["delta_tail"], batch, first_slot)
        parts = jnp.split(jax.nn.silu(qkv), np.cumsum(self.sizes[:2]), axis=1)
        queries, keys, values = (
            part.reshape(len(x), -1, heads.each) for part, heads in zip(parts, net.qkv, strict=True)
        )
        rates, steps = jnp.split(self.rates(x, rows), 2, axis=1)
        log_strength, step_bias = jnp.split(self.decay[...], 2)
        decays = -jnp.exp(log_strength) * jax.nn.softplus(steps + step_bias)
        queries = _unit(queries) * net.keys.each**-0.5
        inputs = (queries, _unit(keys), values, decays, jax.nn.sigmoid(rates))
        mixed, states = delta_rule(inputs, caches["delta"], batch, first_slot)
        mixed = self.norm(mixed, rows)
        gate = jax.nn.sigmoid(gate) if net.gate == "sigmoid" else jax.nn.silu(gate)
        result = self.out(mixed.reshape(len(x), -1) * gate, rows)
        return result, {"delta": states, "delta_tail": tails}


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _L2_EPS)

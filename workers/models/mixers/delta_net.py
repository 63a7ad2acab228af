"""The gated delta net."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workers.kernels.batch import Tensors
from workers.kernels.recurrent import convolve, delta_rule
from workers.models.blocks import Block, LayerStep
from workers.specs.mixers import DeltaNetSpec

_L2_EPS = 1e-6


class DeltaNet(Block):
    spec: DeltaNetSpec

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        net, batch, rows = self.spec, step.batch, step.batch.num_tokens
        sizes = [*map(self.kernels.sharding.size, net.qkv)]
        first_slot = step.depths["delta"] * self.scope.limits.state_slots
        qkv, gate = jnp.split(self.linear("qkvz", x, rows), [sum(sizes)], axis=1)
        taps = self.weights["taps"].reshape(-1, net.taps)
        qkv, tails = convolve(qkv, taps, 1, caches["delta_tail"], batch, first_slot)
        parts = jnp.split(jax.nn.silu(qkv), np.cumsum(sizes[:2]), axis=1)
        queries, keys, values = (
            part.reshape(len(x), -1, heads.each) for part, heads in zip(parts, net.qkv, strict=True)
        )
        rates, steps = jnp.split(self.linear("rates", x, rows), 2, axis=1)
        log_strength, step_bias = jnp.split(self.weights["decay"], 2)
        decays = -jnp.exp(log_strength) * jax.nn.softplus(steps + step_bias)
        queries = _unit(queries) * net.keys.each**-0.5
        inputs = (queries, _unit(keys), values, decays, jax.nn.sigmoid(rates))
        mixed, states = delta_rule(inputs, caches["delta"], batch, first_slot)
        mixed = self.norm("value_norm", mixed, rows, net.values.each, plain=True)
        gate = jax.nn.sigmoid(gate) if net.gate == "sigmoid" else jax.nn.silu(gate)
        result = self.linear("out", mixed.reshape(len(x), -1) * gate, rows, partial=True)
        return result, {"delta": states, "delta_tail": tails}


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _L2_EPS)

"""The gated delta net."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from workers.kernels.batch import Tensors
from workers.kernels.recurrent import DeltaInputs
from workers.models.blocks import Block, LayerStep
from workers.specs.mixers import DeltaNetSpec


class DeltaNet(Block):
    spec: DeltaNetSpec

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        net, own, rows = self.spec, self.weights, step.batch.num_tokens
        qkvz, rates = self.linear("qkvz", x, rows), self.linear("rates", x, rows)
        if net.is_grouped:
            each = net.values.count // net.keys.count
            qkvz = _ungroup(qkvz, [net.keys.each] * 2 + [each * net.values.each] * 2)
            rates = _ungroup(rates, [each] * 2)
        taps = own["taps"].reshape(-1, net.taps)
        mixed, states, tails = self.kernels.delta_net(
            DeltaInputs(qkvz, rates, taps, own["decay"], own["value_norm"]),
            (caches["delta"], caches["delta_tail"]),
            step.batch,
            step.depths["delta"] * self.scope.limits.state_slots,
            net,
            self.scope.norms.eps,
        )
        return self.linear("out", mixed, rows, partial=True), {"delta": states, "delta_tail": tails}


def _ungroup(x: Array, sizes: list[int]) -> Array:
    """[T, groups * parts of these sizes] -> [T, each part of all groups]"""
    parts = jnp.split(x.reshape(len(x), -1, sum(sizes)), np.cumsum(sizes[:-1]), axis=2)
    return jnp.hstack([part.reshape(len(x), -1) for part in parts])

"""The feed-forward blocks: a gated MLP, and a mixture of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from workers.kernels.batch import Routes, Tensors
from workers.kernels.plain import Kernels
from workers.loading.device_arrays import TENSOR_AXIS
from workers.models.blocks import Block, LayerStep, Linear, Parameters, Scope, all_reduce
from workers.specs.layers import ExpertsSpec, MlpSpec


class Mlp(Block):
    """A gated MLP. With a `prefix` it is a shared expert, and its result is left partial."""

    def __init__(self, scope: Scope, spec: MlpSpec, weights: Parameters, prefix: str = "") -> None:
        self.kernels = kernels = scope.kernels
        self.activation = spec.activation
        features = 2 * kernels.sharding.size(spec.inner)
        self.gate_up = Linear(kernels, weights, f"{prefix}gate_up", features)
        self.down = Linear(kernels, weights, f"{prefix}down", scope.hidden_size, not prefix)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        rows = step.batch.num_tokens
        return self.down(self.kernels.glu(self.gate_up(x, rows), self.activation, rows), rows), {}


class RoutedExperts(nnx.Module):
    """A device's experts: a part of each, or some whole. Either way its result is partial.

    Every device has all tokens and routes them alike, so no token travels.
    """

    def __init__(
        self, kernels: Kernels, spec: ExpertsSpec, weights: Parameters, features: int
    ) -> None:
        self.kernels = kernels
        self.spec = spec
        self.gate_up = Linear(kernels, weights, "gate_up", 2 * kernels.sharding.size(spec.inner))
        self.down = Linear(kernels, weights, "down", features)

    def route(self, logits: Array, rows: Array) -> Routes:
        sharding = self.kernels.sharding
        spread = sharding.expert_parallel and sharding.tp_size > 1
        device = lax.axis_index(TENSOR_AXIS) if spread else jnp.int32(0)
        first = device * sharding.experts(self.spec.count)
        return self.kernels.route(logits, self.spec, first, rows)

    def __call__(self, x: Array, routes: Routes, rows: Array, base: Array) -> Array:
        kernels = self.kernels
        gate_up = self.gate_up.by_expert(kernels.dispatch(x, routes), routes, base)
        y = self.down.by_expert(kernels.glu(gate_up, "silu", routes.rows), routes, base)
        return kernels.combine(y, routes, rows)


class Mixture(Block):
    """Routed experts and any shared one. One all-reduce does for both."""

    def __init__(self, scope: Scope, spec: ExpertsSpec, weights: Parameters) -> None:
        self.kernels = kernels = scope.kernels
        self.router = Linear(kernels, weights, "router", spec.count)
        self.experts = RoutedExperts(kernels, spec, weights, scope.hidden_size)
        self.shared = Mlp(scope, spec.shared, weights, "shared_") if spec.shared else None
        if spec.shared:
            self.shared_gate = Linear(kernels, weights, "shared_gate", 1)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        rows = step.batch.num_tokens
        routes = self.experts.route(self.router(x, rows), rows)
        y = self.experts(x, routes, rows, step.first_expert)
        if self.shared:
            y += self.shared(x, caches, step)[0] * jax.nn.sigmoid(self.shared_gate(x, rows))
        return all_reduce(y, self.kernels.sharding), {}

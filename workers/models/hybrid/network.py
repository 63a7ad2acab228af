"""One stage of the hybrid decoder."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from numpy.typing import NDArray

from workers.kernels.batch import Batch
from workers.kernels.plain import MANTISSA_BITS, Kernels
from workers.messages import StepLimits
from workers.models.adapters import ADAPTED, Adapters
from workers.models.blocks import ExpertMlps, Linear, Parameters, Weights
from workers.models.decoder import Projection, embedding_of
from workers.models.groups import Repeat, Turn, as_parameters
from workers.models.hybrid.mixing import Caches, DeltaNet, Origins, SparseAttention
from workers.models.hybrid.streams import Mixer, hybrid_of
from workers.models.hybrid.table_block import TableBlock, take_table_rows
from workers.models.network import Tensors
from workers.specs.tables import table_key, table_rows
from workers.specs.tensors import Axis
from workers.specs.weights import end_parameters

_Carry = tuple[jax.Array, Caches]  # The streams come first.


class SharedMixture(nnx.Module):
    """Routed experts, and one for every token. One sum across devices does for both."""

    def __init__(self, kernels: Kernels, weights: Parameters) -> None:
        size, self.kernels = kernels.layout.size, kernels
        self.router = Linear(kernels, weights, "router", size(Axis.EXPERTS))
        self.experts = ExpertMlps(kernels, weights, size(Axis.HIDDEN))
        self.gate = Linear(kernels, weights, "shared_gate", 1)
        self.gate_up = Linear(kernels, weights, "shared_gate_up", 2 * size(Axis.MLP))
        self.down = Linear(kernels, weights, "shared_down", size(Axis.HIDDEN))

    def __call__(self, x: jax.Array, rows: jax.Array, first_expert: jax.Array) -> jax.Array:
        shared = self.down(self.kernels.swiglu(self.gate_up(x, rows), rows), rows)
        shared *= jax.nn.sigmoid(self.gate(x, rows))
        routes = self.experts.route(self.router(x, rows), rows)
        return self.experts(x, routes, rows, first_expert, shared)


class HybridLayer(nnx.Module):
    def __init__(self, kernels: Kernels, weights: Parameters, page_size: int) -> None:
        self.kernels = kernels
        self.before_attention = Mixer(kernels, weights, "attention")
        self.attention = (
            DeltaNet(kernels, weights)
            if "qkvz" in weights
            else SparseAttention(kernels, weights, page_size)
        )
        self.before_mlp, self.mlp = Mixer(kernels, weights, "mlp"), SharedMixture(kernels, weights)

    def __call__(
        self, carry: _Carry, batch: Batch, origins: Origins, first_expert: jax.Array
    ) -> _Carry:
        (streams, caches), rows = carry, batch.num_tokens
        x, shares = self.before_attention(streams, rows)
        mixed, caches = self.attention(x, caches, batch, origins)
        streams += shares * mixed[:, None]
        x, shares = self.before_mlp(streams, rows)
        streams += shares * self.mlp(x, rows, first_expert)[:, None]
        # A stage boundary rounds to the model's dtype, so every layer boundary does the same.
        return lax.reduce_precision(streams, 8, MANTISSA_BITS[self.kernels.layout.dtype]), caches


_run_layer = jax.jit(HybridLayer.__call__)


class HybridNetwork:
    per_device = True

    def __init__(self, kernels: Kernels, layers: range, limits: StepLimits) -> None:
        layout, hybrid = kernels.layout, hybrid_of(kernels)
        self._kernels, self._layers, self._limits = kernels, layers, limits
        self._streams = (hybrid.streams, layout.config.hidden_size)
        self.constants: dict[str, NDArray[Any]] = {}
        self.head_inputs = hybrid.streams * layout.config.hidden_size
        self.carried: Mapping[str, tuple[int, ...]] = {"hidden": (self.head_inputs,)}
        ends = {parameter.parts for parameter in end_parameters(layout.config)[1]}
        self._slots = layout.slots(layers)
        self._head_slots = [slot for slot in self._slots if slot.parameter.parts in ends]
        self.head_keys = [key for slot in self._head_slots for key in slot.arrays]
        # For each layer, how many of the stage's that come before it are of its kind.
        kinds = hybrid.recurrent[layers.start : layers.stop]
        self._depths = np.array([kinds[:n].count(kind) for n, kind in enumerate(kinds)], np.int32)

    def layers(
        self, weights: Weights, caches: Caches, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Caches]:
        kernels, layout, limits = self._kernels, self._kernels.layout, self._limits
        adapters = Adapters(layout, self._layers, weights, batch.adapters)
        if embedding := embedding_of(kernels, weights, self._slots, adapters):
            streams = embedding(batch.token_ids)[:, None].repeat(self._streams[0], axis=1)
        else:
            streams = inputs["hidden"].astype(jnp.float32).reshape(-1, *self._streams)
        tabled = list(table_rows(layout.config, self._layers))
        bits = [inputs[table_key(layer)] for layer in tabled]
        if not layout.tables_on_disk:
            pairs = zip(tabled, bits, strict=True)
            bits = [take_table_rows(layout, weights[table_key(n)], ids) for n, ids in pairs]

        def run(carry: _Carry, turn: Turn) -> _Carry:
            if "table_kv" in turn.weights:
                (streams, caches), depth = carry, (jnp.array(tabled) < turn.number).sum()
                streams, tails = TableBlock(kernels, turn.weights)(
                    *(streams, jnp.stack(bits)[depth], caches["table_tail"]),
                    *(batch, depth * limits.state_slots),
                )
                carry = streams, caches | {"table_tail": tails}
            depth = jnp.array(self._depths)[turn.number - self._layers.start]
            origins = Origins(depth * limits.num_pages, depth * limits.state_slots)
            own = {name: each for name, each in turn.weights.items() if "table_" not in name}
            layer = HybridLayer(kernels, own, limits.page_size)
            carry = _run_layer(layer, carry, batch, origins, turn.first_expert)
            return carry

        carry = (streams, caches)
        for group in layout.layer_groups(self._layers):
            carry = Repeat(kernels, weights, self._slots, group)(run, carry, adapters)
        return {"hidden": carry[0].reshape(len(streams), -1).astype(layout.dtype)}, carry[1]

    def head(
        self, weights: Weights, hidden: jax.Array, rows: jax.Array, adapters: jax.Array
    ) -> jax.Array:
        kernels, layout = self._kernels, self._kernels.layout
        own = Adapters(layout, self._layers, weights, adapters)
        parameters = dict(as_parameters(layout, weights, self._head_slots))
        parameters |= {s.parameter.name + ADAPTED: own.at(s.parameter) for s in self._head_slots}
        streams = hidden.astype(jnp.float32).reshape(-1, *self._streams)
        x, _ = Mixer(kernels, parameters, "final")(streams, rows)
        return Projection(kernels, weights, self._layers, own)(x, rows)

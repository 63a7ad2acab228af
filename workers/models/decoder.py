"""The decoder: one stage of any of our own models, assembled as its `LayerSpec`s say."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from numpy.typing import NDArray

from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.plain import Kernels
from workers.loading.device_arrays import TENSOR_AXIS
from workers.messages.startup import StepLimits
from workers.models.blocks import (
    ADAPTED,
    Block,
    HyperConnection,
    LayerStep,
    Linear,
    Parameters,
    Residual,
    Scope,
    embed,
    times,
)
from workers.models.feed_forward import Mixture, Mlp
from workers.models.mixers.attention import Attention
from workers.models.mixers.delta_net import DeltaNet
from workers.models.mixers.sparse_attention import SparseAttention
from workers.models.ngram_embedding import NgramEmbedding
from workers.models.stage_weights import Repeat, StageWeights
from workers.specs.layers import (
    BlockSpec,
    ExpertsSpec,
    HyperConnectionSpec,
    LayerSpec,
    MlpSpec,
    ResidualSpec,
)
from workers.specs.layout import LayerGroup, Layout, end_parameters
from workers.specs.mixers import AttentionSpec, DeltaNetSpec, SparseAttentionSpec
from workers.specs.tables import NgramSpec

# The forward function of each kind in the layer vocabulary.
_BLOCKS: dict[type[BlockSpec], Any] = {
    AttentionSpec: Attention,
    SparseAttentionSpec: SparseAttention,
    DeltaNetSpec: DeltaNet,
    MlpSpec: Mlp,
    ExpertsSpec: Mixture,
    NgramSpec: NgramEmbedding,
}
_RESIDUALS: dict[type[ResidualSpec], Any] = {
    ResidualSpec: Residual,
    HyperConnectionSpec: HyperConnection,
}


class Network(Protocol):
    """What a stage's programs need of a model: `Decoder`, an EAGLE-3 head, or one of vLLM's."""

    per_device: bool  # Whether its functions take one device's part of each array, or the whole.
    constants: dict[str, NDArray[Any]]  # Every device holds these, among the weights.
    carried: Mapping[str, tuple[int, ...]]  # What comes from the stage before, for each token.
    head_inputs: int
    head_keys: list[str]  # The weights that `head` needs.

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        """The next stage's inputs, and the caches. The last stage gives "hidden", for `head`."""

    def head(self, weights: Weights, hidden: Array, rows: Array, adapters: Array) -> Array:
        """The logits. `adapters` is like a batch's, for these rows."""


class Layer(nnx.Module):
    def __init__(self, scope: Scope, spec: LayerSpec, weights: Parameters) -> None:
        def build(block: BlockSpec) -> Block:
            built: Block = _BLOCKS[type(block)](scope, block.program(), weights)
            return built

        residual = _RESIDUALS[type(spec.residual)]
        self.embedding = build(spec.embedding) if spec.embedding else None
        self.around_mixer: Residual = residual(scope, spec.residual, weights, "mixer")
        self.mixer = build(spec.mixer)
        self.around_ffn: Residual = residual(scope, spec.residual, weights, "ffn")
        self.ffn = build(spec.ffn)

    def __call__(self, x: Array, caches: Tensors, step: LayerStep) -> tuple[Array, Tensors]:
        rows = step.batch.num_tokens
        if self.embedding:
            x, updated = self.embedding(x, caches, step)
            caches = caches | updated
        for around, block in ((self.around_mixer, self.mixer), (self.around_ffn, self.ffn)):
            inputs, kept = around.read(x, rows)
            output, updated = block(inputs, caches, step)
            # A stage boundary rounds to the model's dtype, so every layer boundary does the same.
            x = around.write(x, output, kept, rows, rounded=block is self.ffn)
            caches = caches | updated
        return x, caches


# Layers of the same kind share one trace.
_run_layer = jax.jit(Layer.__call__)


class _Carry(NamedTuple):
    hidden: Array
    caches: Tensors
    taps: dict[int, Array]  # The inputs of some layers, for a draft.


class Decoder:
    """A stage's layers, with the embedding if they are the first and the head if the last."""

    per_device = True

    def __init__(self, kernels: Kernels, layout: Layout, layers: range, limits: StepLimits) -> None:
        config = layout.config
        self._layout = layout
        self._layers = layers
        self._specs = dict(zip(layers, config.layers[layers.start : layers.stop], strict=True))
        self._scope = Scope(kernels, config.hidden_size, config.layers[-1].norms, limits)
        self._stream = config.layers[-1].residual.shape(config.hidden_size)
        self._first, self._last = end_parameters(config)
        self.constants: dict[str, NDArray[Any]] = {}
        self.head_inputs = math.prod(self._stream)
        names = ["hidden", *(_tap_name(tap) for tap in config.taps if tap < layers.start)]
        self.carried: Mapping[str, tuple[int, ...]] = dict.fromkeys(names, (self.head_inputs,))
        of_head = {parameter.parts for parameter in self._last}
        placements = (p for p in layout.placements(layers) if p.parameter.parts in of_head)
        self.head_keys = [key for placed in placements for key in placed.arrays]

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        """Runs the stage's layers. Tapped hidden states travel along, and the last joins them."""
        layout, config = self._layout, self._layout.config
        own = StageWeights(layout, self._layers, weights, batch.adapters)
        if self._layers.start == 0:
            x = self._embed(own, batch.token_ids)
        else:
            x = inputs["hidden"].astype(jnp.float32).reshape(-1, *self._stream)
        blocks = dict.fromkeys(b.program() for spec in self._specs.values() for b in spec.blocks)
        prepared = {b: _BLOCKS[type(b)].prepare(b, layout, weights, inputs, batch) for b in blocks}

        taps = {tap: inputs[_tap_name(tap)] for tap in config.taps if tap < self._layers.start}
        for group in layout.layer_groups(self._layers):
            # Only the taps that lie within a scan are carried through it.
            carry = _Carry(x, caches, {tap: x for tap in config.taps if tap in group.layers})
            x, caches, tapped = own.run(group, partial(self._run, group, batch, prepared), carry)
            taps |= tapped
        hidden = x.reshape(len(x), -1).astype(layout.dtype)
        named = {_tap_name(tap): held.astype(layout.dtype) for tap, held in taps.items()}
        if config.taps and self._layers.stop == config.num_layers:
            named = {"taps": jnp.hstack([named.get(_tap_name(tap), hidden) for tap in config.taps])}
        return {"hidden": hidden, **named}, caches

    def head(self, weights: Weights, hidden: Array, rows: Array, adapters: Array) -> Array:
        """The logits. Each device computes a range of the vocabulary, and then all share."""
        layout, config = self._layout, self._layout.config
        own = StageWeights(layout, self._layers, weights, adapters).of_end(self._last)
        spec = config.layers[-1].residual
        residual: Residual = _RESIDUALS[type(spec)](self._scope, spec, own, "final")
        x, _ = residual.read(hidden.astype(jnp.float32).reshape(-1, *self._stream), rows)
        held = layout.sharding.size(config.vocabulary)
        logits = Linear(self._scope.kernels, own, "head", held)(x, rows)
        if layout.tp_size > 1:
            logits = lax.all_gather(logits, TENSOR_AXIS, axis=1, tiled=True)
        return times(logits[:, : config.vocab_size], config.logit_scale)

    def _embed(self, weights: StageWeights, token_ids: Array) -> Array:
        """The first residual streams, each of which is the token's embedding."""
        config, (table,) = self._layout.config, self._first
        own = weights.of_end([table], lookup=True)
        adapters = own[table.name + ADAPTED]
        x = embed(self._scope.kernels, own[table.name], table.parts[0], token_ids, adapters)
        scale = config.embedding_scale
        if config.rounds_embedding_scale:
            scale = float(np.array(scale, self._layout.dtype))
        x = jnp.expand_dims(times(x, scale), range(1, len(self._stream)))
        return jnp.broadcast_to(x, (len(x), *self._stream))

    def _run(
        self,
        group: LayerGroup,
        batch: Batch,
        prepared: dict[BlockSpec, Any],
        carry: _Carry,
        repeat: Repeat,
    ) -> _Carry:
        """Runs one layer."""
        spec, sharding = self._specs[repeat.like], self._layout.sharding
        number = repeat.like + repeat.number * group.period
        taps = {
            tap: jnp.where(tap == number, carry.hidden, held) for tap, held in carry.taps.items()
        }
        before = self._cache_users(range(self._layers.start, repeat.like))
        in_period = self._cache_users(group.layers[: group.period])
        experts = spec.ffn.count if isinstance(spec.ffn, ExpertsSpec) else 0
        step = LayerStep(
            batch,
            depths={
                name: jnp.int32(before[name] + repeat.number * in_period[name])
                for name in self._cache_users(range(repeat.like, repeat.like + 1))
            },
            first_expert=jnp.int32(repeat.number * sharding.experts(experts)),
            prepared={k: prepared[v.program()] for k, v in vars(spec).items() if v in spec.blocks},
        )
        layer = Layer(replace(self._scope, norms=spec.norms), spec, repeat.weights)
        x, updated = _run_layer(
            layer, carry.hidden, {k: carry.caches[k] for k in step.depths}, step
        )
        return _Carry(x, carry.caches | updated, taps)

    def _cache_users(self, layers: range) -> Counter[str]:
        """How many of these layers have a part of each cache."""
        sharding, page_size = self._layout.sharding, self._scope.limits.page_size
        return Counter(c.name for n in layers for c in self._specs[n].caches(sharding, page_size))


def _tap_name(layer: int) -> str:
    return f"input_of_{layer}"

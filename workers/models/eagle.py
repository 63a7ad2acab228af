"""An EAGLE-3 head. Position n has the target's hidden states at n, and the token at n + 1."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.plain import Kernels
from workers.messages.startup import StagePlan
from workers.models.blocks import LayerStep, Module, as_parameters, embed
from workers.models.decoder import Decoder
from workers.models.feed_forward import Mlp
from workers.models.mixers.attention import Attention
from workers.specs.mixers import AttentionSpec


def gather_hidden(own: Module, inputs: Tensors, rows: Array, norm_previous: bool) -> Array:
    """Each token's hidden state. A source is a row of "combined" or, from -1 down, "previous"."""
    sources = inputs["sources"]
    previous = inputs["previous"].take(-1 - sources, axis=0, mode="clip").astype(jnp.float32)
    if norm_previous:
        previous = own.norm("final_norm", previous, rows)
    combined = inputs["combined"].take(sources, axis=0, mode="clip").astype(jnp.float32)
    return jnp.where(sources[:, None] < 0, previous, combined)


class EagleNetwork(Decoder):
    """A decoder of one layer, with other inputs. It may borrow the `target`'s embedding."""

    def __init__(self, kernels: Kernels, plan: StagePlan, target: StagePlan) -> None:
        super().__init__(kernels, plan.layout, plan.layers, plan.limits)
        assert plan.layout.config.eagle is not None
        self._eagle = plan.layout.config.eagle
        owner = plan if self._eagle.has_embedding else target
        self._owner = owner.layout
        self._table = held = next(
            placed
            for placed in owner.layout.placements(owner.layers)
            if placed.parameter.parts[0].name == owner.layout.config.embedding_tensor
        )
        self.borrowed: dict[str, str] = {}  # The target's keys, by ours for them.
        if owner is target:
            self._table = held._replace(key="targets_embedding")
            self.borrowed = dict(zip(self._table.arrays, held.arrays, strict=True))

    def combine(self, weights: Weights, taps: Array, rows: Array) -> Array:
        """[T, all tapped hidden states] -> [T, hidden]"""
        own, x = self._module(weights), taps.astype(jnp.float32)
        if self._eagle.norm_before_fc:
            x = own.norm("fc_norm", x, rows, x.shape[1])
        return own.linear("fc", x, rows).astype(self._layout.dtype)

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        scope, kernels, own = self._scope, self._scope.kernels, self._module(weights)
        rows = batch.num_tokens
        x = gather_hidden(own, inputs, rows, norm_previous=self._eagle.norm_output)

        (table,) = as_parameters(self._owner.sharding, weights, [self._table]).values()
        owners = replace(kernels, sharding=self._owner.sharding)
        embedded = embed(owners, table, self._table.parameter.parts[0], batch.token_ids)
        spec = self._specs[0]
        assert isinstance(spec.mixer, AttentionSpec)
        rotation = Attention.prepare(spec.mixer, self._layout, weights, inputs, batch)
        step = LayerStep(batch, {spec.mixer.pool: jnp.int32(0)}, jnp.int32(0), {"mixer": rotation})
        normed = own.norm("hidden_norm", x, rows)
        both = jnp.concatenate([own.norm("mixer_norm", embedded, rows), normed], axis=1)
        mixed, caches = Attention(scope, spec.mixer, own.weights)(both, caches, step)
        x = kernels.add(normed if self._eagle.norm_before_residual else x, mixed, rows)
        update = Mlp(scope, spec.ffn, own.weights).run(own.norm("ffn_norm", x, rows), rows)
        return {"hidden": kernels.add(x, update, rows).astype(self._layout.dtype)}, caches

    def translate(self, weights: Weights, tokens: Array) -> Array:
        """From the head's vocabulary to the target's. A failed row stays -1."""
        if not self._eagle.has_token_map:
            return tokens
        moved = tokens + weights["token_map"].take(tokens, mode="clip").astype(jnp.int32)
        return jnp.where(tokens < 0, tokens, moved.clip(0, self._eagle.target_vocab_size - 1))

    def _module(self, weights: Weights) -> Module:
        own = as_parameters(self._layout.sharding, weights, self._layout.placements(self._layers))
        return Module(self._scope, self._eagle, own)

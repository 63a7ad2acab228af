"""An MTP layer. Position n has its model's hidden state at n, and the token at n + 1."""

import jax.numpy as jnp
from jax import Array

from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.plain import Kernels
from workers.messages.startup import StagePlan
from workers.models.blocks import Module, Parameters, embed
from workers.models.decoder import Decoder, StageWeights
from workers.models.eagle import gather_hidden
from workers.specs.layout import end_parameters

_BORROWED = "target."  # Comes before the keys of the model's weights.


class MtpNetwork(Decoder):
    """A decoder of one layer, with the embedding and the head of the `target`'s last stage."""

    def __init__(self, kernels: Kernels, plan: StagePlan, target: StagePlan) -> None:
        super().__init__(kernels, plan.layout, plan.layers, plan.limits)
        self._target = target
        (self._table,), (self._final_norm, self._head) = end_parameters(target.layout.config)
        held = {p.parameter.parts: p for p in target.layout.placements(target.layers)}
        ends = (self._table, self._final_norm, self._head)
        self.borrowed = {_BORROWED + key: key for end in ends for key in held[end.parts].arrays}
        self.head_keys += [_BORROWED + key for key in held[self._head.parts].arrays]

    def combine(self, weights: Weights, taps: Array, rows: Array) -> Array:
        """The model's hidden states, after its final norm."""
        theirs = Module(self._scope, None, self._theirs(weights).of_end([self._final_norm]))
        return theirs.norm("final_norm", taps.astype(jnp.float32), rows).astype(self._layout.dtype)

    def translate(self, weights: Weights, tokens: Array) -> Array:
        return tokens

    def _streams(self, own: StageWeights, inputs: Tensors, batch: Batch) -> Array:
        ends = Module(self._scope, None, own.of_end([*self._first, *self._last]))
        rows = batch.num_tokens
        x = gather_hidden(ends, inputs, rows, norm_previous=True)
        table = self._theirs(own.arrays).of_end([self._table])[self._table.name]
        embedded = embed(ends.kernels, table, self._table.parts[0], batch.token_ids)
        both = [ends.norm("embedding_norm", embedded, rows), ends.norm("hidden_norm", x, rows)]
        return ends.linear("fc", jnp.hstack(both), rows)

    def _head_weights(self, own: StageWeights) -> Parameters:
        return {**own.of_end(self._last), **self._theirs(own.arrays).of_end([self._head])}

    def _theirs(self, weights: Weights) -> StageWeights:
        theirs = {key: weights[ours] for ours, key in self.borrowed.items() if ours in weights}
        return StageWeights(self._target.layout, self._target.layers, theirs, jnp.zeros(0))

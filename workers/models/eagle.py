"""An EAGLE-3 head. Position n has the target's hidden states at n, and the token at n + 1."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from workers.kernels.batch import Batch
from workers.kernels.plain import Kernels
from workers.models.blocks import (
    Attention,
    Embedding,
    Linear,
    Mlp,
    Offsets,
    Parameters,
    RmsNorm,
    Rotation,
    Weights,
)
from workers.models.decoder import Head, head_slots
from workers.models.groups import as_parameters
from workers.models.network import Tensors
from workers.specs.layout import Layout, Slot

_LAYERS = range(1)


class EagleNetwork:
    """The embedding is in `table`, a slot of `owner`: the head's layout or the target's."""

    per_device = True

    def __init__(self, kernels: Kernels, owner: Layout, table: Slot) -> None:
        layout = kernels.layout
        assert layout.config.eagle is not None
        self._kernels, self._eagle = kernels, layout.config.eagle
        self._owner, self._table = owner, table
        self.constants: dict[str, NDArray[Any]] = {}
        self.carried: Mapping[str, tuple[int, ...]] = {}
        self.head_inputs = layout.config.hidden_size
        self.head_keys = [key for slot in head_slots(layout, _LAYERS) for key in slot.arrays]

    def combine(self, weights: Weights, taps: jax.Array, rows: jax.Array) -> jax.Array:
        """[T, all tapped hidden states] -> [T, hidden]"""
        kernels, own, x = self._kernels, self._parameters(weights), taps.astype(jnp.float32)
        if self._eagle.norm_before_fc:
            x = kernels.rms_norm(x, own["fc_norm"], x.shape[1], rows)
        return Linear(kernels, own, "fc", self.head_inputs)(x, rows).astype(kernels.layout.dtype)

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        """A token's source is a row of "combined" or, counting down from -1, of "previous"."""
        kernels, layout, own = self._kernels, self._kernels.layout, self._parameters(weights)
        rows, sources = batch.num_tokens, inputs["sources"]
        previous = inputs["previous"].take(-1 - sources, axis=0, mode="clip").astype(jnp.float32)
        if self._eagle.norm_output:
            previous = RmsNorm(kernels, own["final_norm"])(previous, rows)
        combined = inputs["combined"].take(sources, axis=0, mode="clip").astype(jnp.float32)
        x = jnp.where(sources[:, None] < 0, previous, combined)

        tokens = RmsNorm(kernels, own["attention_norm"])(self._embed(weights, batch), rows)
        normed = RmsNorm(kernels, own["hidden_norm"])(x, rows)
        mixed, pool = Attention(kernels, own, layout.config.windows[0])(
            jnp.concatenate([tokens, normed], axis=1),
            *(caches["pool"], batch, Rotation.at(batch.positions, layout), jnp.int32(0)),
        )
        x = kernels.add(normed if self._eagle.norm_before_residual else x, mixed, rows)
        offsets = Offsets(jnp.int32(0), jnp.int32(0))
        update = Mlp(kernels, own)(RmsNorm(kernels, own["mlp_norm"])(x, rows), rows, offsets)
        return {"hidden": kernels.add(x, update, rows).astype(layout.dtype)}, {"pool": pool}

    def head(
        self, weights: Weights, hidden: jax.Array, rows: jax.Array, adapters: jax.Array
    ) -> jax.Array:
        return Head(self._kernels, weights, _LAYERS)(hidden, rows)

    def translate(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """From the head's vocabulary to the target's. A failed row stays -1."""
        if not self._eagle.has_token_map:
            return tokens
        moved = tokens + weights["token_map"].take(tokens, mode="clip").astype(jnp.int32)
        return jnp.where(tokens < 0, tokens, moved.clip(0, self._eagle.target_vocab_size - 1))

    def _embed(self, weights: Weights, batch: Batch) -> jax.Array:
        (table,) = as_parameters(self._owner, weights, [self._table]).values()
        held = self._owner.size(self._table.parameter.parts[0].axes[0])
        return Embedding(self._kernels, table, self.head_inputs, held=held)(batch.token_ids)

    def _parameters(self, weights: Weights) -> Parameters:
        layout = self._kernels.layout
        return as_parameters(layout, weights, layout.slots(_LAYERS))

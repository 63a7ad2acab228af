"""Attention over a cache of latents, in plain JAX.

All heads read the same row for a token: its latent, which is key and value at once, and then its
rotary key. Rows are read a block at a time under a running softmax, so memory does not grow with
the context.
"""

import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Batch, Piece, walk
from workers.kernels.sparse_attention import Paged, attend_in_trips

_DECODES_TOGETHER = 8
_QUERIES_PER_TILE = 64
_KEYS_PER_TRIP = 128


def attend(
    queries: Array, rows: Paged, batch: Batch, choices: Array | None, scale: float, size: int
) -> Array:
    """[T, heads, a row's width] -> [T, heads, size], a mean of the rows' first `size` features.

    With [T, K] `choices` of positions, which end in -1, a query reads only those.
    """
    width, step = queries.shape[2], _KEYS_PER_TRIP
    if choices is not None:
        step = min(step, choices.shape[1])
        choices = jnp.pad(choices, [(0, 0), (0, -choices.shape[1] % step)], constant_values=-1)

    def visit(piece: Piece, out: Array) -> Array:
        own, count = piece.take(queries), piece.positions.max() + 1
        sequences, positions, (groups, height) = piece.sequences, piece.positions, piece.rows.shape
        if choices is not None:  # No two queries share their rows, so each is a group.
            own, positions = own.reshape(-1, 1, *own.shape[2:]), positions.reshape(-1, 1)
            sequences, count = sequences.repeat(height), jnp.minimum(count, choices.shape[1])
            chosen = piece.take(choices).reshape(len(own), -1)

        def read(trip: Array) -> tuple[Array, Array, Array]:
            tokens = trip * step + jnp.arange(step)[None]
            if choices is not None:
                tokens = lax.dynamic_slice_in_dim(chosen, trip * step, step, axis=1)
            visible = (tokens[:, None] >= 0) & (tokens[:, None] <= positions[..., None])
            found = rows.read(batch, sequences[:, None], jnp.maximum(tokens, 0))[:, :, None]
            return found[..., :width], found[..., :size], visible

        mixed = attend_in_trips(own[:, :, None], read, -(-count // step), size, scale)
        return piece.put(out, mixed.reshape(groups, height, -1, size))

    out = jnp.zeros((*queries.shape[:2], size), jnp.float32)
    return walk(batch, visit, out, _DECODES_TOGETHER, _QUERIES_PER_TILE)

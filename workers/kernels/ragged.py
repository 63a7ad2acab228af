"""Goes through a ragged batch in pieces of fixed shapes, at a cost that follows its live tokens."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from workers.kernels.batch import Batch

Carry = TypeVar("Carry")


class Piece(NamedTuple):
    """Q consecutive tokens of each of G sequences. One of the two is 1."""

    sequences: jax.Array  # [G]
    rows: jax.Array  # [G, Q] Where there is no token, one past the batch's last row.
    positions: jax.Array  # [G, Q] Where there is no token, -1.

    def take(self, array: jax.Array) -> jax.Array:
        """[T, ...] -> [G, Q, ...], with zeros where there is no token."""
        return array.at[self.rows].get(mode="fill", fill_value=0)

    def put(self, array: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[self.rows].set(values, mode="drop")


def walk(
    batch: Batch, visit: Callable[[Piece, Carry], Carry], carry: Carry, together: int, height: int
) -> Carry:
    """Sequences of one token come `together`; the others in order, `height` tokens at a time."""
    tokens, starts = len(batch.positions), batch.query_starts[:-1]
    counts, together, height = (
        jnp.diff(batch.query_starts),
        min(together, len(starts)),
        min(height, tokens),
    )

    def piece(sequences: jax.Array, rows: jax.Array, inside: jax.Array) -> Piece:
        positions = jnp.where(inside, batch.positions.take(rows, mode="clip"), -1)
        return Piece(sequences, jnp.where(inside, rows, tokens), positions)

    single_ends = jnp.cumsum(counts == 1)

    def visit_singles(trip: jax.Array, carry: Carry) -> Carry:
        numbers = trip * together + jnp.arange(together)
        sequences = jnp.minimum(jnp.sum(single_ends <= numbers[:, None], axis=1), len(starts) - 1)
        inside = numbers < single_ends[-1]
        return visit(piece(sequences, starts[sequences, None], inside[:, None]), carry)

    carry = lax.fori_loop(0, -(-single_ends[-1] // together), visit_singles, carry)
    if tokens == 1:
        return carry
    tiles = jnp.where(counts == 1, 0, -(-counts // height))
    tile_ends = jnp.cumsum(tiles)

    def visit_tile(tile: jax.Array, carry: Carry) -> Carry:
        sequence = jnp.sum(tile_ends <= tile)
        offsets = (tile - tile_ends[sequence] + tiles[sequence]) * height + jnp.arange(height)[None]
        inside = offsets < counts[sequence]
        return visit(piece(sequence[None], starts[sequence] + offsets, inside), carry)

    done: Carry = lax.fori_loop(0, tile_ends[-1], visit_tile, carry)
    return done

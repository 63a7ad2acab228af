"""Indexers, and attention to the blocks of tokens that one picks, in plain JAX on every platform.

A query sees the best few of the whole blocks before it, and the block that is still open. A
decoding token reads just those. A prompt's tokens pick differently, so a tile of them reads each
block once, and masks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Batch, Piece, walk
from workers.kernels.matrix import precision_of
from workers.specs.mixers import Indexer

_DECODES_TOGETHER = 8
_QUERIES_PER_TILE = 64
_KEYS_PER_TRIP = 256
_SCORES_PER_TRIP = 1024
_MASKED = -1e30


@dataclass(frozen=True)
class Paged:
    """One layer's rows in a flat array. Each stands for `tokens` tokens."""

    array: Array
    item: str  # The dtype whose bits it holds.
    first_page: Array
    page_size: int
    tokens: int = 1

    def places(self, batch: Batch, sequences: Array, numbers: Array) -> Array:
        each = self.page_size // self.tokens
        pages = batch.page_table.at[batch.slots[sequences], numbers // each].get(mode="clip")
        return (self.first_page + pages) * each + numbers % each

    def read(self, batch: Batch, sequences: Array, numbers: Array) -> Array:
        return lax.bitcast_convert_type(
            self.array[self.places(batch, sequences, numbers)], self.item
        )

    def written(self, batch: Batch, rows: Array) -> "Paged":
        """The same, with the rows of the tokens that complete one."""
        ends = (jnp.arange(len(rows)) < batch.num_tokens[0]) & (
            (batch.positions + 1) % self.tokens == 0
        )
        places = self.places(batch, batch.sequences, batch.positions // self.tokens)
        rows = jnp.pad(rows, [(0, 0), (0, self.array.shape[1] - rows.shape[1])])
        bits = lax.bitcast_convert_type(rows.astype(self.item), self.array.dtype)
        array = self.array.at[jnp.where(ends, places, len(self.array))].set(bits, mode="drop")
        return Paged(array, self.item, self.first_page, self.page_size, self.tokens)


def attend_sparsely(
    queries: Array,  # [T, KV heads, query heads of each, head size], scaled already
    probes: Array,  # [T, index heads, index size]
    kv: Paged,  # Rows of all keys and then all values.
    index: Paged,
    batch: Batch,
    indexer: Indexer,
) -> Array:
    """Picks each query's blocks and attends to them: the shape of `queries`, in float32."""

    def visit(piece: Piece, out: Array) -> Array:
        chosen = _choose(piece.take(probes), piece, index, batch, indexer)
        return piece.put(out, _attend(piece.take(queries), piece, chosen, kv, batch, indexer.ratio))

    out = jnp.zeros(queries.shape, jnp.float32)
    return walk(batch, visit, out, _DECODES_TOGETHER, _QUERIES_PER_TILE)


def choose_tokens(
    probes: Array, shares: Array, index: Paged, batch: Batch, indexer: Indexer
) -> Array:
    """[T, budget]: the best positions, then -1. `shares` of [T, heads] weigh the probes' scores."""

    def visit(piece: Piece, out: Array) -> Array:
        best = _choose(piece.take(probes), piece, index, batch, indexer, piece.take(shares))[
            ..., 1:
        ]
        spare = [(0, 0), (0, 0), (0, indexer.blocks - best.shape[2])]
        return piece.put(out, jnp.pad(best, spare, constant_values=-1))

    out = jnp.full((len(probes), indexer.blocks), -1)
    return walk(batch, visit, out, _DECODES_TOGETHER, _QUERIES_PER_TILE)


def _choose(
    probes: Array,
    piece: Piece,
    index: Paged,
    batch: Batch,
    indexer: Indexer,
    shares: Array | None = None,
) -> Array:
    """[G, Q, 1 + budget]: each query's blocks, the open one first. -1 fills up the rest."""
    whole = (piece.positions[..., None] + 1) // indexer.ratio
    reach = batch.page_table.shape[1] * index.page_size // indexer.ratio
    budget, step = min(indexer.blocks, reach), min(_SCORES_PER_TRIP, reach)
    earliest = jnp.broadcast_to(jnp.arange(budget), (*piece.rows.shape, budget))

    def merge(trip: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        blocks = trip * step + jnp.arange(step)
        keys = index.read(batch, piece.sequences[:, None], blocks[None])[..., : indexer.head_dim]
        scores = jax.nn.relu(_product("gqhd,gbd->gqhb", probes, keys))
        scores = (scores if shares is None else scores * shares[..., None]).sum(axis=2)
        scores = jnp.where(blocks < whole, scores, -jnp.inf)
        kept, places = lax.top_k(jnp.concatenate([best[0], scores], axis=2), budget)
        earlier = jnp.take_along_axis(best[1], jnp.minimum(places, budget - 1), axis=2)
        return kept, jnp.where(places < budget, earlier, trip * step + places - budget)

    trips = jnp.where(whole.max() > budget, -(-whole.max() // step), 0)
    _, best = lax.fori_loop(0, trips, merge, (jnp.full(earliest.shape, -jnp.inf), earliest))
    best = jnp.where(whole > budget, best, jnp.where(earliest < whole, earliest, -1))
    return jnp.concatenate([whole, best], axis=2)


def _attend(
    queries: Array, piece: Piece, chosen: Array, kv: Paged, batch: Batch, ratio: int
) -> Array:
    groups, height, kv_heads, _, size = queries.shape
    is_decode, latest = height == 1, piece.positions.max()
    step = min(_KEYS_PER_TRIP, batch.page_table.shape[1] * kv.page_size) // ratio
    count = latest // ratio + 1
    if is_decode:
        step = min(step, chosen.shape[2])
        count = jnp.minimum(count + 1, chosen.shape[2])
        chosen = jnp.pad(chosen, [(0, 0), (0, 0), (0, -chosen.shape[2] % step)], constant_values=-1)

    def read(trip: Array) -> tuple[Array, Array, Array]:
        if is_decode:
            blocks = lax.dynamic_slice_in_dim(chosen[:, 0], trip * step, step, axis=1)
            picked = blocks[:, None] >= 0
        else:
            blocks = trip * step + jnp.arange(step)[None]
            picked = (chosen[..., None] == blocks).any(axis=2)
        tokens = (jnp.maximum(blocks, 0)[..., None] * ratio + jnp.arange(ratio)).reshape(groups, -1)
        visible = picked.repeat(ratio, axis=2) & (tokens[:, None] <= piece.positions[..., None])
        rows = kv.read(batch, piece.sequences[:, None], tokens)
        keys, values = jnp.split(rows.reshape(groups, -1, 2 * kv_heads, size), 2, axis=2)
        return keys, values, visible

    return attend_in_trips(queries, read, -(-count // step), size)


def attend_in_trips(
    queries: Array,  # [G, Q, KV heads, query heads of each, head size]
    read: Callable[[Array], tuple[Array, Array, Array]],
    trips: Array,
    value_size: int,
    scale: float = 1.0,
) -> Array:
    """A running softmax. Trips read [G, N, KV heads, size] keys and values, and [G, Q, N] masks."""

    def add(trip: Array, state: Any) -> Any:
        (peak, total, mixed), (keys, values, visible) = state, read(trip)
        # Rows that no query sees hold another request's data, which may be NaN.
        values = jnp.where(visible.any(axis=1)[..., None, None], values.astype(queries.dtype), 0)
        visible = visible[:, :, None, None]
        scores = jnp.where(visible, _product("gqhmd,gnhd->gqhmn", queries, keys) * scale, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.where(visible, jnp.exp(scores - new_peak), 0), jnp.exp(peak - new_peak)
        update = _product("gqhmn,gnhd->gqhmd", weights.astype(values.dtype), values)
        return new_peak, total * fade + weights.sum(axis=-1, keepdims=True), mixed * fade + update

    column = partial(jnp.full, (*queries.shape[:-1], 1), dtype=jnp.float32)
    empty = (column(_MASKED), column(0), jnp.zeros((*queries.shape[:-1], value_size), jnp.float32))
    _, total, mixed = lax.fori_loop(0, trips, add, empty)
    return cast(Array, mixed / jnp.where(total == 0, 1, total))


def _product(axes: str, a: Array, b: Array) -> Array:
    precision = precision_of(a.dtype)
    # XLA's CPU back end lacks some products of bf16. A TPU's compiler removes this widening.
    return jnp.einsum(axes, a.astype(jnp.float32), b.astype(jnp.float32), precision=precision)

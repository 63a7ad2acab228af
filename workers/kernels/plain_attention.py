"""Ragged paged attention in plain JAX, over the page layout of the Pallas kernel.

The pool is [pages, page_size, 2 * kv_heads, head_dim], with each head's key and value adjacent.
Its loops run over the live part of the batch, so a step's cost does not follow the pool's size.
"""

import jax
import jax.numpy as jnp
from jax import lax

from workers.kernels.batch import Batch

_KEYS_PER_BLOCK = 128
_QUERIES_PER_TILE = 64
_MASKED = -1e30  # Finite, so that a block with nothing visible gives no NaN.


def store_kv(
    pool: jax.Array, keys: jax.Array, values: jax.Array, batch: Batch, first_page: jax.Array
) -> jax.Array:
    """Writes [T, kv_heads, head_dim] keys and values to their pages. Padding writes nothing."""
    pages, page_size, *row = pool.shape
    page = batch.page_table[batch.sequences, batch.positions // page_size] + first_page
    live = jnp.arange(len(keys)) < batch.num_tokens[0]
    slots = jnp.where(live, page * page_size + batch.positions % page_size, pages * page_size)
    rows = lax.bitcast_convert_type(jnp.stack([keys, values], axis=2), pool.dtype)
    flat = pool.reshape(pages * page_size, *row)
    return flat.at[slots].set(rows.reshape(-1, *row), mode="drop").reshape(pool.shape)


def attend(
    queries: jax.Array,
    pool: jax.Array,
    batch: Batch,
    first_page: jax.Array,
    scale: float,
    window: int | None,
) -> jax.Array:
    """[T, heads, head_dim] -> the same shape, in float32."""
    tokens, table = len(queries), batch.page_table + first_page
    starts, counts = batch.query_starts[:-1], jnp.diff(batch.query_starts)

    # Sequences with one token, the decoding ones, are done together.
    single = counts == 1
    positions = jnp.where(single, batch.kv_lens - 1, -1)[:, None]
    own = queries[jnp.minimum(starts, tokens - 1), None]
    decoded = _attend_tiles(own, positions, table, pool, scale, window)[:, 0]
    out = decoded[batch.sequences]

    # The others are cut into tiles of consecutive queries, which share the keys that they read.
    height = min(tokens, _QUERIES_PER_TILE)
    tiles = jnp.where(single, 0, -(-counts // height))
    tile_ends = jnp.cumsum(tiles)

    def prefill(tile: jax.Array, out: jax.Array) -> jax.Array:
        sequence = jnp.sum(tile_ends <= tile)
        number = tile - tile_ends[sequence] + tiles[sequence]
        rows = starts[sequence] + number * height + jnp.arange(height)
        inside = rows < batch.query_starts[sequence + 1]
        source = jnp.minimum(rows, tokens - 1)
        positions = jnp.where(inside, batch.positions[source], -1)
        result = _attend_tiles(
            queries[None, source], positions[None], table[None, sequence], pool, scale, window
        )
        return out.at[jnp.where(inside, rows, tokens)].set(result[0], mode="drop")

    finished: jax.Array = lax.fori_loop(0, tile_ends[-1], prefill, out)
    return finished


def _attend_tiles(
    queries: jax.Array,  # [tiles, height, heads, head_dim]
    positions: jax.Array,  # [tiles, height]; -1 where there is no query
    table: jax.Array,  # [tiles, pages per sequence]
    pool: jax.Array,
    scale: float,
    window: int | None,
) -> jax.Array:
    """Walks over the keys a block at a time, keeping a running softmax."""
    tiles, height, _, head_dim = queries.shape
    page_size, kv_heads = pool.shape[1], pool.shape[2] // 2
    block_pages = max(1, _KEYS_PER_BLOCK // page_size)
    block = block_pages * page_size
    grouped = queries.reshape(tiles, height, kv_heads, -1, head_dim).astype(jnp.float32)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    State = tuple[jax.Array, jax.Array, jax.Array]

    def visit(number: jax.Array, state: State) -> State:
        peak, total, mixed = state
        pages = table.take(number * block_pages + jnp.arange(block_pages), axis=1, mode="clip")
        kv = lax.bitcast_convert_type(pool[pages], queries.dtype).astype(jnp.float32)
        kv = kv.reshape(tiles, block, kv_heads, 2, head_dim)
        distance = positions[:, :, None] - (number * block + jnp.arange(block))
        visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
        # Slots that no query sees hold another request's data, which may be NaN.
        values = jnp.where(visible.any(axis=1)[:, :, None, None], kv[:, :, :, 1], 0)
        visible = visible[:, :, None, None]

        scores = jnp.einsum("tqhgd,tkhd->tqhgk", grouped, kv[:, :, :, 0], precision=precision)
        scores = jnp.where(visible, scores * scale, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - new_peak), 0)
        fade = jnp.exp(peak - new_peak)
        update = jnp.einsum("tqhgk,tkhd->tqhgd", weights, values, precision=precision)
        return new_peak, total * fade + weights.sum(axis=-1, keepdims=True), mixed * fade + update

    last = positions.max()
    earliest = jnp.where(positions >= 0, positions, last).min()
    first = 0 if window is None else jnp.maximum(earliest - window + 1, 0)
    column = (*grouped.shape[:-1], 1)
    empty = (jnp.full(column, _MASKED), jnp.zeros(column), jnp.zeros_like(grouped))
    _, total, mixed = lax.fori_loop(first // block, last // block + 1, visit, empty)
    result: jax.Array = mixed / jnp.where(total == 0, 1, total)
    return result.reshape(queries.shape)

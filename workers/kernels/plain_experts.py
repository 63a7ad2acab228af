"""Routing and the grouped matmul of a mixture of experts, in plain JAX.

Each of a token's K choices becomes a row, and the rows are sorted by expert. There is room for all
T * K of them, so no token is dropped however the router leans.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Routes
from workers.specs.layers import ExpertsSpec

_ROWS_PER_TILE = 32


def route(logits: Array, experts: ExpertsSpec, first: Array, held: int, rows: Array) -> Routes:
    # top_k alone would put 0 before -0, where the other kernels see a tie.
    top, chosen = lax.top_k(jnp.where(logits == 0, 0, logits), experts.per_token)
    gates = jnp.exp(top - jax.nn.logsumexp(top if experts.normalize else logits, 1, keepdims=True))
    # A NaN with its sign bit set sorts last, and would go unnoticed.
    gates = jnp.where(jnp.isnan(logits).any(axis=1, keepdims=True), jnp.nan, gates)
    live = jnp.arange(len(logits))[:, None] < rows[0]
    here = live & (first <= chosen) & (chosen < first + held)
    # A counting sort. The TPU compiler takes many seconds over a sort of a large step's rows.
    picks = here[:, :, None] & (chosen[:, :, None] == first + jnp.arange(held))  # [T, K, E]
    so_far = jnp.cumsum(picks.any(axis=1), axis=0, dtype=jnp.int32)  # [T, E]
    sizes = so_far[-1]
    ends = jnp.cumsum(sizes) - sizes + so_far  # Of each expert's rows, up to each token.
    places = jnp.where(picks, ends[:, None], 0).sum(axis=2) - 1
    tokens = (
        jnp.zeros(places.size, jnp.int32)
        .at[places.ravel()]
        .set(jnp.arange(places.size) // experts.per_token, mode="drop", wrap_negative_indices=False)
    )
    return Routes(tokens, places, gates, sizes, sizes.sum(keepdims=True))


def combine(y: Array, routes: Routes) -> Array:
    # [K, T, features]. With K in the middle, a TPU would copy the rows into other tiles.
    places, gates = routes.places.T, routes.gates.T[:, :, None]
    # Rows that no token points to may hold anything, including NaN.
    return jnp.where(places[:, :, None] >= 0, y[places] * gates, 0).sum(axis=0)


def by_group(
    multiply: Callable[[Array, Array], Array],  # Takes rows and their expert.
    x: Array,
    sizes: Array,
    features: int,
) -> Array:
    """Walks over each expert's rows in tiles, so an expert without rows costs nothing.

    A tile may hang over into the next expert's rows, which are written after it.
    """
    rows, height = len(x), min(len(x), _ROWS_PER_TILE)
    starts, tiles = jnp.cumsum(sizes) - sizes, -(-sizes // height)
    tile_ends = jnp.cumsum(tiles)
    x = jnp.pad(x, [(0, height), (0, 0)])

    def visit(tile: Array, out: Array) -> Array:
        expert = jnp.sum(tile_ends <= tile)
        top = starts[expert] + (tile - tile_ends[expert] + tiles[expert]) * height
        product = multiply(lax.dynamic_slice_in_dim(x, top, height), expert)
        return lax.dynamic_update_slice_in_dim(out, product, top, 0)

    out: Array = lax.fori_loop(0, tile_ends[-1], visit, jnp.zeros((len(x), features)))
    return out[:rows]

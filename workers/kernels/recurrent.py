"""Operations that carry a request's state from step to step, in plain JAX on every platform.

State lies in flat arrays, by layer and then by slot; `first` is the number of slots before a
layer's. A sequence that begins ignores what its slot holds, so slots are never cleared.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from workers.kernels.batch import Batch, Piece, walk

_DECODES_TOGETHER = 8
_CHUNK_TOKENS = 64

_exactly = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def convolve(
    x: Array, taps: Array, spacing: int, tails: Array, batch: Batch, first: Array
) -> tuple[Array, Array]:
    """Convolves each channel of [T, channels] by [channels, taps] whose last is for the token.

    A slot's tail is a ring of rows, in which a position has the place that is its remainder.
    """
    count, rows = taps.shape[1], jnp.arange(len(x))
    length = max((count - 1) * spacing, 1)
    origin = (first + batch.token_slots) * length
    in_chunk = (rows - batch.query_starts[batch.sequences])[:, None]
    total = x * taps[:, -1]
    for back in range(1, count):
        lag = back * spacing
        earlier = batch.positions - lag
        kept = jnp.where(earlier[:, None] >= 0, tails[origin + earlier % length], 0)
        total += jnp.where(in_chunk >= lag, jnp.roll(x, lag, axis=0), kept) * taps[:, -1 - back]
    # All reads come first, so that the tails can be written in place.
    total, x = lax.optimization_barrier((total, x))
    stays = rows < batch.num_tokens[0]
    stays &= batch.positions >= batch.kv_lens[batch.sequences] - length
    places = jnp.where(stays, origin + batch.positions % length, len(tails))
    return total, tails.at[places].set(x, mode="drop")


def delta_rule(
    inputs: tuple[Array, ...], states: Array, batch: Batch, first: Array
) -> tuple[Array, Array]:
    """The gated delta rule: [T, heads, value size], and the states.

    `inputs` are queries and keys [T, key heads, key size], values [T, heads, value size], and
    [T, heads] of logarithms of decay and of rates. A state is [heads, key size, value size].
    For each token it decays, is corrected at that rate to give the value for the key, and is read.
    """

    def visit(piece: Piece, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, states = carry
        queries, keys, values, decays, rates = map(piece.take, inputs)
        queries, keys = (x.repeat(values.shape[2] // x.shape[2], axis=2) for x in (queries, keys))
        slots, start = first + batch.slots[piece.sequences], piece.positions[:, 0]
        state = jnp.where(start[:, None, None, None] > 0, states[slots], 0)
        advance = _one_token if values.shape[1] == 1 else _chunk
        results, state = advance(state, queries, keys, values, decays, rates)
        places = jnp.where(start >= 0, slots, len(states))
        return piece.put(out, results), states.at[places].set(state, mode="drop")

    carry = (jnp.zeros_like(inputs[2]), states)
    return walk(batch, visit, carry, _DECODES_TOGETHER, _CHUNK_TOKENS)


def _one_token(state: Array, *inputs: Array) -> tuple[Array, Array]:
    query, key, value, decay, rate = (each[:, 0] for each in inputs)
    state = state * jnp.exp(decay)[:, :, None, None]
    correction = (value - (state * key[..., None]).sum(axis=2)) * rate[..., None]
    state = state + key[..., None] * correction[:, :, None]
    return (state * query[..., None]).sum(axis=2)[:, None], state


def _chunk(state: Array, *inputs: Array) -> tuple[Array, Array]:
    """The rule for a chunk. A correction is linear in those before it, so one solve does."""
    queries, keys, values, decays, rates = (x.swapaxes(1, 2) for x in inputs)  # [G, H, Q, ...]
    since_start, count = jnp.cumsum(decays, axis=2), decays.shape[2]
    between = since_start[..., :, None] - since_start[..., None, :]
    fades = jnp.exp(jnp.where(jnp.tri(count, dtype=bool), between, -jnp.inf))

    def from_state(probes: Array) -> Array:
        return _exactly("ghqk,ghkv->ghqv", probes, state) * jnp.exp(since_start)[..., None]

    def overlaps(probes: Array) -> Array:
        return _exactly("ghqk,ghjk->ghqj", probes, keys) * fades

    corrections = lax.linalg.triangular_solve(
        overlaps(keys) * rates[..., None],
        (values - from_state(keys)) * rates[..., None],
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    results = from_state(queries) + _exactly("ghqj,ghjv->ghqv", overlaps(queries), corrections)
    added = _exactly("ghqk,ghqv->ghkv", keys * fades[:, :, -1, :, None], corrections)
    return results.swapaxes(1, 2), state * jnp.exp(since_start[:, :, -1, None, None]) + added

"""The convolution and the delta rule, which carry a request's state from step to step.

State lies in flat arrays, by layer and then by slot; `first` is the number of slots before a
layer's. A sequence that begins ignores what its slot holds, so slots are never cleared.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workers.kernels.batch import Batch, Piece, walk
from workers.messages.steps import STATE_CHUNK_TOKENS
from workers.specs.mixers import DeltaNetSpec

_DECODES_TOGETHER = 8
_L2_EPS = 1e-6

_exactly = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class DeltaInputs(NamedTuple):
    """What a delta net mixes, on one device."""

    qkvz: Array  # [T, all queries, keys and values, and a gate for each feature of the values]
    rates: Array  # [T, 2 * heads] For the rate of correction, then for that of decay.
    taps: Array  # [queries, keys and values, taps]
    decay: Array  # [2 * heads] The logarithm of its strength, then its bias.
    norm: Array  # [value size]


def _moves(batch: Batch) -> tuple[Array, Array, list[tuple[Array, Array]]]:
    """For each sequence: its first position, the slot that has its state, and the slots to write,
    each with the length that its state is to stand for. A length of 0 writes nothing.
    """
    sources, kept, save_slots, saved = batch.state_moves.reshape(4, -1)
    begins = batch.kv_lens - jnp.diff(batch.query_starts)
    return begins, sources, [(batch.slots, kept), (save_slots, saved)]


def convolve(
    x: Array, taps: Array, spacing: int, tails: Array, batch: Batch, first: Array
) -> tuple[Array, Array]:
    """Convolves each channel of [T, channels] by [channels, taps] whose last is for the token."""
    count, starts, (begins, sources, writes) = taps.shape[1], batch.query_starts[:-1], _moves(batch)
    length = max((count - 1) * spacing, 1)
    places = jnp.arange(length)
    old = tails[(first + sources)[:, None] * length + places]  # [S, length, channels]
    old = jnp.where(begins[:, None, None] > 0, old, 0)

    def inputs_at(sequences: Array, offsets: Array) -> Array:
        """Those so far into a sequence's chunk or, if that is negative, before it."""
        before = old.at[sequences, length + jnp.minimum(offsets, -1)].get(mode="clip")
        within = x.take(starts[sequences] + offsets, axis=0, mode="clip")
        return jnp.where(offsets[..., None] < 0, before, within)

    in_chunk = jnp.arange(len(x)) - starts[batch.sequences]
    total = x * taps[:, -1]
    for back in range(1, count):
        total += inputs_at(batch.sequences, in_chunk - back * spacing) * taps[:, -1 - back]
    slots, ends = (jnp.stack(column)[..., None] for column in zip(*writes, strict=True))
    new = inputs_at(jnp.arange(len(starts))[:, None], ends - begins[:, None] - length + places)
    # All reads come first, so that the tails can be written in place.
    total, new = lax.optimization_barrier((total, new))
    rows = jnp.where(ends > 0, (first + slots) * length + places, len(tails))
    return total, tails.at[rows].set(new, mode="drop")


def delta_net(
    given: DeltaInputs,
    caches: tuple[Array, Array],
    batch: Batch,
    first: Array,
    spec: DeltaNetSpec,
    eps: float,
) -> tuple[Array, Array, Array]:
    """All between the projections: [T, features of the values], the states and the tails."""
    (states, tails), count, channels = caches, len(given.qkvz), len(given.taps)
    qkv, gate = jnp.split(given.qkvz, [channels], axis=1)
    qkv, tails = convolve(qkv, given.taps, 1, tails, batch, first)
    key_features = (channels - gate.shape[1]) // 2
    parts = jnp.split(jax.nn.silu(qkv), np.array([1, 2]) * key_features, axis=1)
    queries, keys, values = (
        part.reshape(count, -1, heads.each) for part, heads in zip(parts, spec.qkv, strict=True)
    )
    (rates, steps), (log_strength, bias) = jnp.split(given.rates, 2, 1), jnp.split(given.decay, 2)
    decays = -jnp.exp(log_strength) * jax.nn.softplus(steps + bias)
    queries = _unit(queries) * spec.keys.each**-0.5
    inputs = (queries, _unit(keys), values, decays, jax.nn.sigmoid(rates))
    mixed, states = _delta_rule(inputs, states, batch, first)
    mixed *= lax.rsqrt(jnp.square(mixed).mean(axis=-1, keepdims=True) + eps) * given.norm
    gate = jax.nn.sigmoid(gate) if spec.gate == "sigmoid" else jax.nn.silu(gate)
    return mixed.reshape(count, -1) * gate, states, tails


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _L2_EPS)


def _delta_rule(
    inputs: tuple[Array, ...], states: Array, batch: Batch, first: Array
) -> tuple[Array, Array]:
    """The gated delta rule: [T, heads, value size], and the states.

    `inputs` are queries and keys [T, key heads, key size], values [T, heads, value size], and
    [T, heads] of logarithms of decay and of rates. A state is [heads, key size, value size].
    For each token it decays, is corrected at that rate to give the value for the key, and is read.
    """
    begins, sources, ((own_slots, kept), (save_slots, saved)) = _moves(batch)

    def visit(piece: Piece, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, states), sequences, start = carry, piece.sequences, piece.positions[:, 0]
        queries, keys, values, decays, rates = map(piece.take, inputs)
        queries, keys = (x.repeat(values.shape[2] // x.shape[2], axis=2) for x in (queries, keys))
        own, height = own_slots[sequences], values.shape[1]
        source = jnp.where(start == begins[sequences], sources[sequences], own)
        state = jnp.where(start[:, None, None, None] > 0, states[first + source], 0)
        # After how many of the piece's tokens the request's own state is wanted, and a saved one.
        counts = jnp.stack([jnp.minimum(kept[sequences] - start, height), saved[sequences] - start])
        advance = _one_token if height == 1 else _chunk
        results, after = advance(state, counts, queries, keys, values, decays, rates)
        is_due = (start >= 0) & (counts > 0) & (counts <= height)
        slots = jnp.where(is_due, first + jnp.stack([own, save_slots[sequences]]), len(states))
        return piece.put(out, results), states.at[slots].set(after, mode="drop")

    carry = (jnp.zeros_like(inputs[2]), states)
    return walk(batch, visit, carry, _DECODES_TOGETHER, STATE_CHUNK_TOKENS)


def _one_token(state: Array, counts: Array, *inputs: Array) -> tuple[Array, Array]:
    query, key, value, decay, rate = (each[:, 0] for each in inputs)
    state = state * jnp.exp(decay)[:, :, None, None]
    correction = (value - (state * key[..., None]).sum(axis=2)) * rate[..., None]
    state = state + key[..., None] * correction[:, :, None]
    return (state * query[..., None]).sum(axis=2)[:, None], state[None]


def _chunk(state: Array, counts: Array, *inputs: Array) -> tuple[Array, Array]:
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

    def state_after(tokens: Array) -> Array:
        last = (tokens[0] - 1).clip(0, count - 1)  # A piece of several tokens has one sequence.
        added = _exactly("ghqk,ghqv->ghkv", keys * fades[:, :, last, :, None], corrections)
        return state * jnp.exp(since_start[:, :, last, None, None]) + added

    return results.swapaxes(1, 2), jnp.stack([state_after(each) for each in counts])

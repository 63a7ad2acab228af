"""Penalties and logit biases: what the host counts for a request, and the device's programs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from workers.messages.steps import PENDING_TOKEN, Chunk, RequestSampling
from workers.runtime.batching import ENTRIES_PER_CALL, NO_SLOT

Tokens = Array | NDArray[np.int32]  # A step's sampled tokens, by row of logits.
_Arguments = tuple[NDArray[Any], ...]


class SamplingState:
    """One request's settings, and what its penalties have counted so far.

    The device has a row for the request, with what to take off each token's logit and whether the
    token has occurred. This works out the entries that change, so a step's cost does not grow with
    the context. The repetition penalty counts the prompt too; the other two only the output.
    """

    def __init__(self, given: RequestSampling) -> None:
        self.given = given
        self.settings = given.settings
        self.changes_logits = self.settings.has_penalties or bool(self.settings.logit_bias)
        self.is_on_device = False
        self._biases = dict(self.settings.logit_bias)
        history = np.frombuffer(given.history, np.int32)
        self._counts = Counter(history[given.prompt_len :].tolist())
        self._length = len(history)
        self._draft_ids: list[int] = []  # Those of the last chunk.

    def entries(self) -> tuple[NDArray[Any], ...]:
        """The row at first: tokens, whether each has occurred, and its amount."""
        history = np.frombuffer(self.given.history, np.int32)
        special = np.array([*{*self._counts, *self._biases}], np.int32)
        tokens = np.union1d(history, special)
        amounts = np.zeros(len(tokens), np.float32)
        amounts[np.searchsorted(tokens, special)] = [*map(self.amount, special.tolist())]
        return tokens, np.isin(tokens, history), amounts

    def advance(self, chunk: Chunk, newest: int) -> set[int]:
        """Counts the output up to a chunk's `newest` token. Returns the tokens that it added."""
        position = chunk.start + len(chunk.token_ids) - chunk.num_draft_tokens - 1
        added = []
        if self.settings.has_penalties and position >= self._length:
            # The chunk begins after the draft tokens that were accepted.
            added = [*self._draft_ids[: position - self._length], newest]
            self._counts.update(added)
            self._length = position + 1
        self._draft_ids = chunk.draft_ids
        return set(added)

    def amount(self, token: int, further: int = 0) -> float:
        """What comes off the token's logit, if it occurs `further` times more in the output."""
        count, own = self._counts[token] + further, self.settings
        penalty = count * own.frequency_penalty + (count > 0) * own.presence_penalty
        return penalty - self._biases.get(token, 0.0)


class Row(NamedTuple):
    """A row of logits. A known token is scored by sampling under a mask that allows only it."""

    chunk: Chunk
    position: int  # Of the token that it gives.
    state: SamplingState
    known_token: int | None = None

    @property
    def num_draft_tokens(self) -> int:
        """How many of its chunk's draft tokens come before it."""
        chunk = self.chunk
        return self.position - chunk.start - len(chunk.token_ids) + chunk.num_draft_tokens


def resolve(token: int, earlier: Tokens | None) -> int:
    """The token itself or, for a pending one, what the earlier step gave. It waits for that."""
    if token > PENDING_TOKEN:
        return token
    # A row without finite logits gave -1. Its request has failed, so any token will do.
    return 0 if earlier is None else max(int(np.asarray(earlier)[PENDING_TOKEN - token]), 0)


def penalty_updates(rows: Sequence[Row], earlier: Tokens | None) -> Iterator[_Arguments]:
    """Arguments for `set_penalties`, which bring the device up to this step."""
    changed: list[tuple[int, int, bool, float]] = []
    for row in rows:
        chunk, state = row.chunk, row.state
        if not state.changes_logits or row.num_draft_tokens:
            continue
        if not state.is_on_device:
            state.is_on_device = True
            tokens, *values = state.entries()
            yield from _in_calls(chunk.slot, np.full(len(tokens), chunk.slot), tokens, *values)
        if state.settings.has_penalties:
            # This may wait for the earlier step, but the device has this one's layers meanwhile.
            newest = resolve(chunk.token_ids[-1 - chunk.num_draft_tokens], earlier)
            added = state.advance(chunk, newest)
            changed += ((chunk.slot, token, True, state.amount(token)) for token in added)
    if changed:
        yield from _in_calls(NO_SLOT, *map(np.array, zip(*changed, strict=True)))


def _in_calls(cleared: int, *columns: NDArray[Any]) -> Iterator[_Arguments]:
    """The first call also clears a slot. The columns are slots, tokens, flags and amounts."""
    for start in range(0, len(columns[0]), ENTRIES_PER_CALL):
        *places, amounts = (column[start : start + ENTRIES_PER_CALL] for column in columns)
        ints = np.full((3, ENTRIES_PER_CALL), NO_SLOT, np.int32)
        floats = np.zeros(ENTRIES_PER_CALL, np.float32)
        ints[:, : len(amounts)], floats[: len(amounts)] = places, amounts
        yield np.array(NO_SLOT if start else cleared, np.int32), ints, floats


def set_penalties(
    penalties: list[Array], cleared: Array, entries: Array, amounts: Array
) -> list[Array]:
    """The program that clears a slot, and then sets `entries` of [slots, tokens, flags]."""
    places = (entries[0], entries[1])
    emptied = (a.at[cleared].set(0, mode="drop") for a in penalties)
    return [
        array.at[places].set(values.astype(array.dtype), mode="drop")
        for array, values in zip(emptied, (amounts, entries[2]), strict=True)
    ]


def row_penalties(rows: Sequence[Row], size: int, max_draft_tokens: int) -> _Arguments | None:
    """Arguments for `penalize`; None if no row has penalties or biases.

    For each row: its slot and its repetition penalty, then the draft tokens before it, which the
    slot does not count yet, with their amounts.
    """
    if not any(row.state.changes_logits for row in rows):
        return None
    ints = np.full((size, 1 + max_draft_tokens), NO_SLOT, np.int32)
    floats = np.ones(ints.shape, np.float32)
    for number, row in enumerate(rows):
        if (state := row.state).changes_logits:
            ints[number, 0], floats[number, 0] = row.chunk.slot, state.settings.repetition_penalty
        if state.settings.has_penalties and row.num_draft_tokens:
            drafted = Counter(row.chunk.draft_ids[: row.num_draft_tokens])
            ints[number, 1 : 1 + len(drafted)] = list(drafted)
            floats[number, 1 : 1 + len(drafted)] = [state.amount(*each) for each in drafted.items()]
    return ints, floats


def penalize(logits: Array, penalties: list[Array], ints: Array, floats: Array) -> Array:
    """The program that applies the slots' penalties and biases."""
    amounts, occurred = (a.at[ints[:, 0]].get(mode="fill", fill_value=0) for a in penalties)
    drafted = (jnp.arange(len(logits))[:, None], ints[:, 1:])
    amounts = amounts.at[drafted].set(floats[:, 1:], mode="drop")
    factor = jnp.where(occurred.at[drafted].set(1, mode="drop"), floats[:, :1], 1)
    return jnp.where(logits > 0, logits / factor, logits * factor) - amounts

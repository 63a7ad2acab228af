"""The host's side of sampling: what it keeps of each request, and the sampler's arguments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from workers.kernels.batch import Samples
from workers.kernels.plain_sampling import SETTINGS
from workers.loading.digests import scramble
from workers.messages.steps import (
    MAX_TOP_LOGPROBS,
    PENDING_TOKEN,
    Chunk,
    Outcome,
    RequestSampling,
    Sampling,
    TokenLogprobs,
)
from workers.runtime.batching import ENTRIES_PER_CALL, NO_SLOT
from workers.specs.backends import ceil_div

Tokens = jax.Array | NDArray[np.int32]  # A step's sampled tokens, by row of logits.
Array = NDArray[Any]

NOT_FINITE = "the model's logits are not finite (NaN or infinity)"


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

    def entries(self) -> tuple[Array, Array, Array]:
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
        self._draft_ids = draft_ids(chunk)
        return set(added)

    def amount(self, token: int, further: int = 0) -> float:
        """What comes off the token's logit, if it occurs `further` times more in the output."""
        count, own = self._counts[token] + further, self.settings
        penalty = count * own.frequency_penalty + (count > 0) * own.presence_penalty
        return penalty - self._biases.get(token, 0.0)


_FOR_SCORES = [
    SamplingState(RequestSampling(Sampling(logprobs=n))) for n in range(MAX_TOP_LOGPROBS + 1)
]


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


def draft_ids(chunk: Chunk) -> list[int]:
    return chunk.token_ids[len(chunk.token_ids) - chunk.num_draft_tokens :]


def resolve(token: int, earlier: Tokens | None) -> int:
    """The token itself or, for a pending one, what the earlier step gave. It waits for that."""
    if token > PENDING_TOKEN:
        return token
    # A row without finite logits gave -1. Its request has failed, so any token will do.
    return 0 if earlier is None else max(int(np.asarray(earlier)[PENDING_TOKEN - token]), 0)


def logit_rows(
    chunks: Sequence[Chunk], states: Sequence[SamplingState], lead: int = 0
) -> list[Row]:
    rows: list[Row] = []
    for chunk, state in zip(chunks, states, strict=True):
        end = chunk.start + len(chunk.token_ids) + 1 + lead
        first = end - chunk.logit_rows
        if scoring := chunk.scoring:
            plain = _FOR_SCORES[scoring.logprobs]
            rows += (Row(chunk, at, plain, t) for at, t in enumerate(scoring.token_ids, first))
            first += len(scoring.token_ids)
        rows += (Row(chunk, position, state) for position in range(first, end))
    return rows


def noise(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float32]:
    """Uniform in [0, 1), from a request's seed and a token's position and nothing else."""
    keys = scramble(np.array(seeds, np.int64).view(np.uint64))
    bits = scramble(keys + np.array(positions, np.uint64)) >> np.uint64(40)
    return bits.astype(np.float32) / np.float32(1 << 24)


def row_settings(rows: Sequence[Row], size: int) -> NDArray[np.float32]:
    """[size, len(SETTINGS)]. Padding rows are greedy and ask for nothing."""
    settings = np.empty((size, len(SETTINGS)), np.float32)
    settings[len(rows) :] = (0, 0, 1, 0, 0, -1)
    own = [row.state.settings for row in rows]
    draws = noise([s.seed for s in own], [row.position for row in rows]).tolist()
    settings[: len(rows)] = [
        (s.temperature, s.top_k, s.top_p, s.min_p, draw, -1 if s.logprobs is None else s.logprobs)
        for s, draw in zip(own, draws, strict=True)
    ]
    return settings


def penalty_updates(rows: Sequence[Row], earlier: Tokens | None) -> Iterator[tuple[Array, ...]]:
    """Arguments for the program that brings the device's penalties up to this step."""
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
            added = state.advance(
                chunk, resolve(chunk.token_ids[-1 - chunk.num_draft_tokens], earlier)
            )
            changed += ((chunk.slot, token, True, state.amount(token)) for token in added)
    if changed:
        yield from _in_calls(NO_SLOT, *map(np.array, zip(*changed, strict=True)))


def _in_calls(cleared: int, *columns: Array) -> Iterator[tuple[Array, ...]]:
    """The first call also clears a slot. The columns are slots, tokens, flags and amounts."""
    for start in range(0, len(columns[0]), ENTRIES_PER_CALL):
        *places, amounts = (column[start : start + ENTRIES_PER_CALL] for column in columns)
        ints = np.full((3, ENTRIES_PER_CALL), NO_SLOT, np.int32)
        floats = np.zeros(ENTRIES_PER_CALL, np.float32)
        ints[:, : len(amounts)], floats[: len(amounts)] = places, amounts
        yield np.array(NO_SLOT if start else cleared, np.int32), ints, floats


def row_penalties(
    rows: Sequence[Row], size: int, max_draft_tokens: int
) -> tuple[Array, Array] | None:
    """Arguments for the penalize program; None if no row has penalties or biases.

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
            drafted = Counter(draft_ids(row.chunk)[: row.num_draft_tokens])
            ints[number, 1 : 1 + len(drafted)] = list(drafted)
            floats[number, 1 : 1 + len(drafted)] = [state.amount(*each) for each in drafted.items()]
    return ints, floats


def row_masks(rows: Sequence[Row], size: int, vocab_size: int) -> NDArray[np.uint32] | None:
    """The argument for the mask program; None if every row allows every token."""

    def banned(row: Row) -> tuple[int, ...]:
        return row.state.given.banned if row.position < row.state.given.banned_until else ()

    if not any(
        row.known_token is not None or row.chunk.grammar_mask or banned(row) for row in rows
    ):
        return None
    masks = np.full((size, ceil_div(vocab_size, 32)), 0xFFFF_FFFF, np.uint32)
    for mask, row in zip(masks, rows, strict=False):
        if row.known_token is not None:
            mask[:] = 0
            mask[row.known_token // 32] = 1 << row.known_token % 32
        elif (chunk := row.chunk).grammar_mask is not None:
            own = np.frombuffer(chunk.grammar_mask, "<u4").reshape(1 + chunk.num_draft_tokens, -1)
            mask[:] = own[row.num_draft_tokens, : len(mask)]
        if tokens := banned(row):
            words, bits = np.divmod(np.array(tokens, np.uint32), 32)
            np.bitwise_and.at(mask, words, ~(np.uint32(1) << bits))
    return masks


def count_accepted(chunk: Chunk, sampled: Sequence[int]) -> int:
    """How many of a chunk's draft tokens stand, given the tokens from its rows of logits."""
    drafted = draft_ids(chunk)
    return next((n for n, token in enumerate(drafted) if token != sampled[n]), len(drafted))


def read_outcomes(
    chunks: Sequence[Chunk], states: Sequence[SamplingState], samples: Samples | None
) -> list[Outcome]:
    """Each chunk's outcome. It waits for the device, and fetches only what was asked for."""
    outcomes = [Outcome() for _ in chunks]
    if samples is None:
        return outcomes
    tokens = np.asarray(samples.tokens).tolist()
    wanted = [state.settings.logprobs for state in states]
    if any(chunk.scoring for chunk in chunks) or {*wanted} != {None}:
        logprobs, top_ids, top_logprobs = (a.tolist() for a in jax.device_get(samples[1:]))

    def report(rows: range, top: int) -> list[TokenLogprobs]:
        return [TokenLogprobs(logprobs[r], top_ids[r][:top], top_logprobs[r][:top]) for r in rows]

    rows = 0
    for chunk, top, outcome in zip(chunks, wanted, outcomes, strict=True):
        start, rows = rows, rows + chunk.logit_rows
        end = (
            start + count_accepted(chunk, tokens[start:rows]) + 1
            if chunk.num_draft_tokens
            else rows
        )
        if -1 in tokens[start:end]:
            outcome.error = NOT_FINITE
            continue
        if scoring := chunk.scoring:
            scored = range(start, start + len(scoring.token_ids))
            outcome.scores, start = report(scored, scoring.logprobs), scored.stop
        outcome.token_ids = tokens[start:end]
        if top is not None:
            outcome.logprobs = report(range(start, end), top)
    return outcomes

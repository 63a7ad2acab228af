"""The host's side of sampling: each row's settings, noise, penalties and mask, and the results."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from workers.kernels.batch import Samples
from workers.kernels.plain_sampling import SETTINGS
from workers.loading.digests import scramble
from workers.messages import PENDING_TOKEN, Chunk, Outcome, Sampling, TokenLogprobs
from workers.runtime.programs import PENALTIES_PER_CALL
from workers.specs.backends import ceil_div

Tokens = jax.Array | NDArray[np.int32]  # A step's sampled tokens, by row of logits.

NOT_FINITE = "the model's logits are not finite (NaN or infinity)"


class Row(NamedTuple):
    """A row of logits. A known token is scored by sampling under a mask that allows only it."""

    chunk: Chunk
    position: int  # Of the token that it gives.
    sampling: Sampling
    known_token: int | None = None


def logit_rows(chunks: Sequence[Chunk], lead: int = 0) -> list[Row]:
    rows: list[Row] = []
    for chunk in chunks:
        end = chunk.start + len(chunk.token_ids) + 1 + lead
        first = end - chunk.logit_rows
        if scoring := chunk.scoring:
            plain = Sampling(logprobs=scoring.logprobs)
            rows += (Row(chunk, at, plain, t) for at, t in enumerate(scoring.token_ids, first))
            first += len(scoring.token_ids)
        rows += (Row(chunk, position, chunk.sampling) for position in range(first, end))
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
    own = [row.sampling for row in rows]
    draws = noise([s.seed for s in own], [row.position for row in rows]).tolist()
    settings[: len(rows)] = [
        (s.temperature, s.top_k, s.top_p, s.min_p, draw, -1 if s.logprobs is None else s.logprobs)
        for s, draw in zip(own, draws, strict=True)
    ]
    return settings


def penalty_lists(
    rows: Sequence[Row], size: int, earlier: Tokens | None = None
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
    """Arguments for the penalize program, with one entry for each token whose logit changes."""
    places, penalties = [], []
    for number, row in enumerate(rows):
        own = row.sampling
        if row.known_token is None and (own.has_penalties or own.logit_bias or row.chunk.banned):
            tokens, repetitions, amounts = _penalties(row, earlier)
            places.append([np.full(len(tokens), number), tokens])
            penalties.append([repetitions, amounts])
    if not places:
        return
    every_place, every_penalty = np.hstack(places), np.hstack(penalties)
    for start in range(0, every_place.shape[1], PENALTIES_PER_CALL):
        part = np.s_[:, start : start + PENALTIES_PER_CALL]
        # Unused entries point past the last row, where writes are dropped.
        padding = [(0, 0), (0, PENALTIES_PER_CALL - every_place[part].shape[1])]
        yield (
            np.pad(every_place[part], padding, constant_values=size).astype(np.int32),
            np.pad(every_penalty[part], padding, constant_values=1).astype(np.float32),
        )


def _penalties(
    row: Row, earlier: Tokens | None
) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.float64]]:
    """The repetition penalty counts the prompt too; presence and frequency only the output."""
    chunk, own = row.chunk, row.sampling
    past = np.frombuffer(chunk.history, np.int32)[: row.position]
    if own.has_penalties and earlier is not None and chunk.token_ids[0] <= PENDING_TOKEN:
        # This waits for the earlier step, but the device has this one's layers to go on with.
        past = np.append(past, max(np.asarray(earlier)[PENDING_TOKEN - chunk.token_ids[0]], 0))
    output = past[chunk.prompt_len :]
    repeated = past if own.repetition_penalty != 1 else output
    biased = np.array([token for token, _ in own.logit_bias], np.int32)
    banned = np.array(chunk.banned, np.int32)
    tokens = np.unique(np.concatenate([repeated, biased, banned]))

    repetitions = np.ones(len(tokens))
    repetitions[np.searchsorted(tokens, repeated)] = own.repetition_penalty
    counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
    amounts = counts * float(own.frequency_penalty) + (counts > 0) * own.presence_penalty
    amounts[np.searchsorted(tokens, biased)] -= [bias for _, bias in own.logit_bias]
    amounts[np.searchsorted(tokens, banned)] = np.inf
    return tokens, repetitions, amounts


def row_masks(rows: Sequence[Row], size: int, vocab_size: int) -> NDArray[np.uint32] | None:
    """The argument for the mask program; None if every row allows every token."""
    if all(row.known_token is None and row.chunk.grammar_mask is None for row in rows):
        return None
    masks = np.full((size, ceil_div(vocab_size, 32)), 0xFFFF_FFFF, np.uint32)
    for mask, row in zip(masks, rows, strict=False):
        if row.known_token is not None:
            mask[:] = 0
            mask[row.known_token // 32] = 1 << row.known_token % 32
        elif (chunk := row.chunk).grammar_mask is not None:
            own = np.frombuffer(chunk.grammar_mask, "<u4").reshape(1 + chunk.num_draft_tokens, -1)
            mask[:] = own[row.position - chunk.start - len(chunk.token_ids) - 1, : len(mask)]
    return masks


def count_right(chunk: Chunk, sampled: Sequence[int]) -> int:
    """How many of a chunk's draft tokens stand, given the tokens from its rows of logits."""
    draft_ids = chunk.token_ids[len(chunk.token_ids) - chunk.num_draft_tokens :]
    return next(
        (n for n, draft_id in enumerate(draft_ids) if draft_id != sampled[n]), len(draft_ids)
    )


def read_outcomes(chunks: Sequence[Chunk], samples: Samples | None) -> list[Outcome]:
    """Waits for the device. Only token ids cross to the host, unless log-probabilities are due."""
    outcomes = [Outcome() for _ in chunks]
    if samples is None:
        return outcomes
    tokens = np.asarray(samples.tokens).tolist()
    if any(chunk.scoring or chunk.sampling.logprobs is not None for chunk in chunks):
        logprobs, top_ids, top_logprobs = (a.tolist() for a in jax.device_get(samples[1:]))

    def report(rows: range, top: int) -> list[TokenLogprobs]:
        return [TokenLogprobs(logprobs[r], top_ids[r][:top], top_logprobs[r][:top]) for r in rows]

    rows = 0
    for chunk, outcome in zip(chunks, outcomes, strict=True):
        start, rows = rows, rows + chunk.logit_rows
        end = start + count_right(chunk, tokens[start:rows]) + 1 if chunk.num_draft_tokens else rows
        if -1 in tokens[start:end]:
            outcome.error = NOT_FINITE
            continue
        if scoring := chunk.scoring:
            scored = range(start, start + len(scoring.token_ids))
            outcome.scores, start = report(scored, scoring.logprobs), scored.stop
        outcome.token_ids = tokens[start:end]
        if chunk.sampling.logprobs is not None:
            outcome.logprobs = report(range(start, end), chunk.sampling.logprobs)
    return outcomes

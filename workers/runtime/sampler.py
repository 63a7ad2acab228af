"""The host's side of sampling: each row's settings, noise and penalties, and reading results."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from workers.kernels.batch import Samples
from workers.kernels.plain_sampling import SETTINGS
from workers.loading.digests import scramble
from workers.messages import Chunk, Outcome, TokenLogprobs
from workers.runtime.programs import PENALTIES_PER_CALL

NOT_FINITE = "the model's logits are not finite (NaN or infinity)"

Row = tuple[Chunk, int]  # A chunk, and the position of a token to sample for it.


def logit_rows(chunks: Sequence[Chunk]) -> list[Row]:
    return [
        (chunk, chunk.start + len(chunk.token_ids) - back)
        for chunk in chunks
        for back in reversed(range(chunk.logit_rows))
    ]


def noise(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float32]:
    """Uniform in [0, 1), from a request's seed and a token's position and nothing else."""
    keys = scramble(np.array(seeds, np.int64).view(np.uint64))
    bits = scramble(keys + np.array(positions, np.uint64)) >> np.uint64(40)
    return bits.astype(np.float32) / np.float32(1 << 24)


def row_settings(rows: Sequence[Row], size: int) -> NDArray[np.float32]:
    """[size, len(SETTINGS)]. Padding rows are greedy and ask for nothing."""
    settings = np.empty((size, len(SETTINGS)), np.float32)
    settings[len(rows) :] = (0, 0, 1, 0, 0, -1)
    own = [chunk.sampling for chunk, _ in rows]
    draws = noise([s.seed for s in own], [position for _, position in rows]).tolist()
    settings[: len(rows)] = [
        (s.temperature, s.top_k, s.top_p, s.min_p, draw, -1 if s.logprobs is None else s.logprobs)
        for s, draw in zip(own, draws, strict=True)
    ]
    return settings


def penalty_lists(
    rows: Sequence[Row], size: int
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float32]]]:
    """Arguments for the penalize program, one entry for each distinct token in a row's past.

    The repetition penalty counts the prompt too; presence and frequency count only the output.
    """
    places, penalties = [], []
    for row, (chunk, position) in enumerate(rows):
        own = chunk.sampling
        if not own.has_penalties:
            continue
        past = np.frombuffer(chunk.history, np.int32)[:position]
        output = past[chunk.prompt_len :]
        tokens = np.unique(past if own.repetition_penalty != 1 else output)
        counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
        amounts = counts * own.frequency_penalty + (counts > 0) * own.presence_penalty
        places.append([np.full(len(tokens), row), tokens])
        penalties.append([np.full(len(tokens), own.repetition_penalty), amounts])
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


def read_outcomes(chunks: Sequence[Chunk], samples: Samples | None) -> list[Outcome]:
    """Waits for the device. Only token ids cross to the host, unless log-probabilities are due."""
    outcomes = [Outcome() for _ in chunks]
    if samples is None:
        return outcomes
    tokens = np.asarray(samples.tokens).tolist()
    if any(chunk.sampling.logprobs is not None for chunk in chunks):
        logprobs, top_ids, top_logprobs = (a.tolist() for a in jax.device_get(samples[1:]))
    end = 0
    for chunk, outcome in zip(chunks, outcomes, strict=True):
        start, end = end, end + chunk.logit_rows
        if -1 in tokens[start:end]:
            outcome.error = NOT_FINITE
            continue
        outcome.token_ids = tokens[start:end]
        if (top := chunk.sampling.logprobs) is not None:
            outcome.logprobs = [
                TokenLogprobs(logprobs[row], top_ids[row][:top], top_logprobs[row][:top])
                for row in range(start, end)
            ]
    return outcomes

"""Runs a draft for the chunks of a step, once the target has sampled for them.

A draft has pages of its own, under the same ids as the target's. Whatever they hold, only the
number of right guesses depends on it. Each pass takes the tokens of the one before it on the
device, so the host waits only for the last.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workers.messages import PENDING_TOKEN, Chunk, Drafting, Sampling
from workers.runtime.runner import Launch, Prepared, StageRunner
from workers.runtime.sampler import Tokens


class Turn(NamedTuple):
    """One chunk, as the target's step has left it."""

    chunk: Chunk
    wanted: Drafting
    first_row: int  # Of its tokens in the step.
    token_ids: list[int]  # Those of them that stand.
    newest: int  # Pending, in the target's samples. It means nothing unless the chunk samples.

    def run(self, token_ids: list[int], start: int) -> Chunk:
        # The same noise makes the draft's draw the target's, as far as the two models agree.
        own = self.chunk.sampling
        sampling = Sampling(own.temperature, own.top_k, own.top_p, own.min_p, seed=own.seed)
        return Chunk(token_ids, start, self.chunk.pages, min(self.wanted.count, 1), sampling)


class ModelDrafter:
    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner

    def guess(self, turns: Sequence[Turn], step: Prepared, target: Launch) -> list[Tokens]:
        """Each pass's tokens, with a row for each turn. Those that want the most come first."""
        chunks = []
        for turn in turns:
            wanted, newest = turn.wanted, [turn.newest] * bool(turn.wanted.count)
            known = [*wanted.before, *turn.token_ids, *newest]
            first = turn.chunk.start - len(wanted.before)
            start = min(wanted.start, first + len(known) - len(newest))
            if known[start - first :]:
                chunks.append(turn.run(known[start - first :], start))
        if not chunks:
            return []
        self._catch_up(chunks, target.sampled)
        passes, tokens = [], target.sampled
        while chunks:
            tokens = self.runner.launch(self.runner.prepare(chunks), {}, tokens).sampled
            passes += [] if tokens is None else [tokens]
            chunks = _following(chunks, turns, len(passes))
        return passes

    def _catch_up(self, chunks: list[Chunk], earlier: Tokens | None) -> None:
        """Runs and removes the chunks' first tokens, until what is left fits one step."""
        most = self.runner.plan.limits.max_num_batched_tokens
        while (room := min(sum(len(chunk.token_ids) for chunk in chunks) - most, most)) > 0:
            heads = []
            for chunk in chunks:
                if count := min(len(chunk.token_ids) - 1, room):
                    heads.append(Chunk(chunk.token_ids[:count], chunk.start, chunk.pages))
                    chunk.token_ids, chunk.start = chunk.token_ids[count:], chunk.start + count
                    room -= count
            self.runner.launch(self.runner.prepare(heads), {}, earlier)


class EagleDrafter:
    """A page's last entry depends on the token after it, so in a shared prefix one may be stale."""

    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner

    def guess(self, turns: Sequence[Turn], step: Prepared, target: Launch) -> list[Tokens]:
        runner, chunks, sources = self.runner, [], list[int]()
        for turn in turns:
            after = turn.newest if turn.wanted.after is None else turn.wanted.after
            chunks.append(turn.run([*turn.token_ids[1:], after], turn.chunk.start))
            sources += range(turn.first_row, turn.first_row + len(turn.token_ids))
        live = np.array([step.tokens], np.int32)
        combined = runner.call("combine", step.size, target.outputs["taps"], live)
        inputs: Mapping[str, Any] = {"combined": combined}
        passes, tokens = list[Tokens](), target.sampled
        while chunks:
            prepared = runner.prepare(chunks, lead=1)
            padded = np.zeros(prepared.size, np.int32)
            padded[: len(sources)] = sources
            launch = runner.launch(prepared, {**inputs, "sources": padded}, tokens)
            if launch.sampled is None:
                break
            tokens = runner.call("translate", len(launch.sampled), launch.sampled)
            passes.append(tokens)
            chunks = _following(chunks, turns, len(passes))
            sources = [-1 - row for row in range(len(chunks))]
            inputs = {"combined": combined, "previous": launch.outputs["hidden"]}
        return passes


def _following(chunks: Sequence[Chunk], turns: Sequence[Turn], done: int) -> list[Chunk]:
    return [
        turn.run([PENDING_TOKEN - row], chunk.start + len(chunk.token_ids))
        for row, (chunk, turn) in enumerate(zip(chunks, turns, strict=False))
        if turn.wanted.count > done
    ]

"""The proposers, which run a draft's passes for the chunks of a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workers.messages.steps import PENDING_TOKEN, Chunk, DraftRequest, RequestSampling, Sampling
from workers.runtime.runner import Launch, Prepared, StageRunner
from workers.runtime.sampling.penalties import Tokens


class SampledChunk(NamedTuple):
    """One chunk, as the target's step has left it."""

    chunk: Chunk
    settings: Sampling
    wanted: DraftRequest
    first_row: int  # Of its tokens in the step.
    token_ids: list[int]  # Those of them that stand.
    newest: int  # Pending, in the target's samples. It means nothing unless the chunk samples.

    def run(self, token_ids: list[int], start: int) -> Chunk:
        # The same noise makes the draft's draw the target's, as far as the two models agree.
        own = self.settings
        plain = Sampling(own.temperature, own.top_k, own.top_p, own.min_p, seed=own.seed)
        rows = min(self.wanted.count, 1)
        return Chunk(token_ids, start, self.chunk.slot, rows, sampling=RequestSampling(plain))


@dataclass
class DraftModelProposer:
    """Drafts with a smaller model."""

    runner: StageRunner

    def propose(
        self, sampled: Sequence[SampledChunk], step: Prepared, target: Launch
    ) -> list[Tokens]:
        """Each pass's tokens, with a row for each chunk. Those that want the most come first."""
        chunks = []
        for each in sampled:
            wanted, newest = each.wanted, [each.newest] * bool(each.wanted.count)
            known = [*wanted.before, *each.token_ids, *newest]
            first = each.chunk.start - len(wanted.before)
            start = min(wanted.start, first + len(known) - len(newest))
            if known[start - first :]:
                chunks.append(each.run(known[start - first :], start))
        if not chunks:
            return []
        self._catch_up(chunks, target.sampled)
        passes, tokens = [], target.sampled
        while chunks:
            tokens = self.runner.launch(self.runner.prepare(chunks), {}, tokens).sampled
            passes += [] if tokens is None else [tokens]
            chunks = _following(chunks, sampled, len(passes))
        return passes

    def _catch_up(self, chunks: list[Chunk], earlier: Tokens | None) -> None:
        """Runs and removes the chunks' first tokens, until what is left fits one step."""
        most = self.runner.plan.limits.max_num_batched_tokens
        while (room := min(sum(len(chunk.token_ids) for chunk in chunks) - most, most)) > 0:
            heads = []
            for chunk in chunks:
                if count := min(len(chunk.token_ids) - 1, room):
                    heads.append(Chunk(chunk.token_ids[:count], chunk.start, chunk.slot))
                    chunk.token_ids, chunk.start = chunk.token_ids[count:], chunk.start + count
                    room -= count
            self.runner.launch(self.runner.prepare(heads), {}, earlier)


@dataclass
class EagleProposer:
    """Drafts with an EAGLE-3 head or an MTP layer.

    A page's last entry depends on the token after it, so in a shared prefix one may be stale.
    """

    runner: StageRunner

    def propose(
        self, sampled: Sequence[SampledChunk], step: Prepared, target: Launch
    ) -> list[Tokens]:
        runner, chunks, sources = self.runner, [], list[int]()
        for each in sampled:
            after = each.newest if each.wanted.after is None else each.wanted.after
            chunks.append(each.run([*each.token_ids[1:], after], each.chunk.start))
            sources += range(each.first_row, each.first_row + len(each.token_ids))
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
            chunks = _following(chunks, sampled, len(passes))
            sources = [-1 - row for row in range(len(chunks))]
            inputs = {"combined": combined, "previous": launch.outputs["hidden"]}
        return passes


def _following(chunks: Sequence[Chunk], sampled: Sequence[SampledChunk], done: int) -> list[Chunk]:
    return [
        each.run([PENDING_TOKEN - row], chunk.start + len(chunk.token_ids))
        for row, (chunk, each) in enumerate(zip(chunks, sampled, strict=False))
        if each.wanted.count > done
    ]

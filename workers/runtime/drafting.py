"""A last stage with a draft: it ends each step by guessing the tokens of the next."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.loading.adapters import Factors
from workers.messages import PENDING_TOKEN, Chunk, Drafting, Fill, Outcome
from workers.models.blocks import Weights
from workers.runtime.draft_programs import DraftPrograms, EaglePrograms
from workers.runtime.drafters import EagleDrafter, ModelDrafter, Turn
from workers.runtime.runner import HostTensors, Launch, Prepared, StageRunner
from workers.runtime.sampler import Tokens, count_right


class DraftingRunner:
    """All hosts of the stage sample the same tokens, so they run the same passes of the draft."""

    def __init__(self, target: StageRunner, programs: DraftPrograms, weights: Weights) -> None:
        borrowed = {key: target.weights[theirs] for key, theirs in programs.borrowed.items()}
        runner = StageRunner(programs, {**weights, **borrowed})
        self._target = target
        self._drafter = (
            EagleDrafter(runner) if isinstance(programs, EaglePrograms) else ModelDrafter(runner)
        )

    def compile(self, on_progress: OnProgress = ignore_progress) -> None:
        self._target.compile(on_progress)
        self._drafter.runner.compile(
            lambda activity, done, total: on_progress(f"{activity} the draft", done, total)
        )

    def rehearse(self) -> None:
        self._target.rehearse()
        step = self._target.largest_step()
        for chunk in step.chunks:
            has_room = len(chunk.token_ids) < self._target.plan.limits.max_model_len
            chunk.drafting = Drafting(int(has_room), 0, [])
        self.launch(step, self.blank_inputs()).collect()

    def blank_inputs(self) -> HostTensors:
        return self._target.blank_inputs()

    def take_adapter(self, fill: Fill, factors: Factors) -> None:
        self._target.take_adapter(fill, factors)

    def prepare(self, chunks: Sequence[Chunk]) -> Prepared:
        return self._target.prepare(chunks)

    def launch(self, step: Prepared, inputs: HostTensors, earlier: Tokens | None = None) -> Launch:
        launch = self._target.launch(step, inputs, earlier)
        turns = _turns(step.chunks, launch.sampled, earlier)
        if not turns:
            return launch
        order = sorted(turns, key=lambda number: -turns[number].wanted.count)
        passes = self._drafter.guess([turns[number] for number in order], step, launch)
        vocabulary = range(self._target.plan.layout.config.vocab_size)

        def collect() -> list[Outcome]:
            outcomes, guessed = launch.collect(), [np.asarray(each).tolist() for each in passes]
            assert isinstance(outcomes, list)
            for row, number in enumerate(order):
                own = (tokens[row] for tokens in guessed[: turns[number].wanted.count])
                outcomes[number].drafted = list(takewhile(vocabulary.__contains__, own))
            return outcomes

        return launch._replace(collect=collect)


def _turns(
    chunks: Sequence[Chunk], sampled: Tokens | None, earlier: Tokens | None
) -> dict[int, Turn]:
    """By chunk. It waits for the target only if there are guesses, to see which of them stand."""
    tokens = np.asarray(sampled).tolist() if any(chunk.guesses for chunk in chunks) else []
    turns, first_row, rows = {}, 0, 0
    for number, chunk in enumerate(chunks):
        rows += chunk.logit_rows
        if chunk.drafting is not None:
            wrong = chunk.guesses - count_right(chunk, tokens[rows - chunk.logit_rows : rows])
            standing = chunk.token_ids[: len(chunk.token_ids) - wrong]
            if standing[0] <= PENDING_TOKEN:
                row = PENDING_TOKEN - standing[0]
                standing[0] = 0 if earlier is None else max(int(np.asarray(earlier)[row]), 0)
            newest = PENDING_TOKEN - max(rows - 1 - wrong, 0)
            turns[number] = Turn(chunk, chunk.drafting, first_row, standing, newest)
        first_row += len(chunk.token_ids)
    return turns

"""Speculative decoding on the last stage: after the target has sampled, a draft proposes tokens.

A draft has pages of its own, under the same ids as the target's. Whatever they hold, only the
number of accepted tokens depends on it. Each pass takes the tokens of the one before it on the
device, so the host waits only for the last.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh
from jax.stages import Lowered

from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.kernels.choice import choose_kernels
from workers.kernels.plain import Kernels
from workers.loading.adapters import Factors
from workers.loading.global_arrays import describe
from workers.messages.startup import KernelChoice, StagePlan
from workers.messages.steps import (
    PENDING_TOKEN,
    Chunk,
    DraftRequest,
    LoadLoRA,
    Outcome,
    RequestSampling,
    Sampling,
)
from workers.models.blocks import Weights
from workers.models.eagle import EagleNetwork
from workers.runtime.programs import StagePrograms
from workers.runtime.runner import Launch, Prepared, StageRunner
from workers.runtime.sampler import Tokens, count_accepted, resolve
from workers.runtime.transport import HostTensors


class DraftPrograms(StagePrograms):
    """A draft uses the target's page table, and samples without penalties or masks."""

    def every(self) -> list[tuple[Callable[[int], Lowered], int]]:
        unused = (self.set_pages, self.set_penalties, self.penalize, self.mask)
        return [each for each in super().every() if each[0] not in unused]


class EaglePrograms(DraftPrograms):
    def __init__(self, plan: StagePlan, mesh: Mesh, kernels: Kernels, target: StagePlan) -> None:
        assert plan.layout.config.eagle is not None
        self._eagle = eagle = plan.layout.config.eagle
        owner = plan if eagle.has_embedding else target
        placements = owner.layout.placements(owner.layers)
        table = held = next(
            placed
            for placed in placements
            if placed.parameter.parts[0].name == owner.layout.config.embedding_tensor
        )
        if owner is target:
            table = held._replace(key="targets_embedding")
        self._network = EagleNetwork(kernels, plan.layout, plan.limits, owner.layout, table)
        super().__init__(plan, mesh, kernels, self._network)
        if owner is target:
            self.borrowed = dict(zip(table.arrays, held.arrays, strict=True))
            self._weights |= {key: describe(array, mesh) for key, array in table.arrays.items()}

    def every(self) -> list[tuple[Callable[[int], Lowered], int]]:
        combines = ((self.combine, size) for size in self.token_sizes)
        return [*super().every(), *combines, (self.translate, self.most_rows)]

    def inputs(self, tokens: int) -> dict[str, Shape]:
        hidden, dtype = self.network.head_inputs, self.plan.layout.dtype
        return super().inputs(tokens) | {
            "combined": self._everywhere((self.token_sizes[-1], hidden), dtype),
            "previous": self._everywhere((self.most_rows, hidden), dtype),
            "sources": self._everywhere((tokens,), "int32"),
        }

    def combine(self, tokens: int) -> Lowered:
        """(weights, the target's taps, live rows) -> an input of `layers`, of one fixed size"""

        def run_combine(weights: Weights, taps: jax.Array, live: jax.Array) -> jax.Array:
            padding = [(0, self.token_sizes[-1] - tokens), (0, 0)]
            return jnp.pad(self._network.combine(weights, taps, live), padding)

        shape = (tokens, len(self._eagle.taps) * self._eagle.target_hidden_size)
        taps = self._everywhere(shape, self.plan.layout.dtype)
        return self._lower(run_combine, (self._weights, taps, self._everywhere((1,), "int32")))

    def translate(self, rows: int) -> Lowered:
        """(weights, sampled tokens) -> the target's ids for them"""
        tokens = self._everywhere((rows,), "int32")
        return self._lower(self._network.translate, (self._weights, tokens))


def draft_programs(target: StagePlan, mesh: Mesh, choice: KernelChoice) -> DraftPrograms | None:
    if (plan := target.draft) is None:
        return None
    kernels = choose_kernels(plan.layout.sharding, choice)
    if plan.layout.config.eagle is None:
        return DraftPrograms(plan, mesh, kernels)
    return EaglePrograms(plan, mesh, kernels, target)


class _SampledChunk(NamedTuple):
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


class DraftModelProposer:
    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner

    def propose(
        self, sampled_chunks: Sequence[_SampledChunk], step: Prepared, target: Launch
    ) -> list[Tokens]:
        """Each pass's tokens, with a row for each chunk. Those that want the most come first."""
        chunks = []
        for each in sampled_chunks:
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
            chunks = _following(chunks, sampled_chunks, len(passes))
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


class EagleProposer:
    """A page's last entry depends on the token after it, so in a shared prefix one may be stale."""

    def __init__(self, runner: StageRunner) -> None:
        self.runner = runner

    def propose(
        self, sampled_chunks: Sequence[_SampledChunk], step: Prepared, target: Launch
    ) -> list[Tokens]:
        runner, chunks, sources = self.runner, [], list[int]()
        for each in sampled_chunks:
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
            chunks = _following(chunks, sampled_chunks, len(passes))
            sources = [-1 - row for row in range(len(chunks))]
            inputs = {"combined": combined, "previous": launch.outputs["hidden"]}
        return passes


def _following(
    chunks: Sequence[Chunk], sampled_chunks: Sequence[_SampledChunk], done: int
) -> list[Chunk]:
    return [
        each.run([PENDING_TOKEN - row], chunk.start + len(chunk.token_ids))
        for row, (chunk, each) in enumerate(zip(chunks, sampled_chunks, strict=False))
        if each.wanted.count > done
    ]


class SpecDecodeRunner:
    """All hosts of the stage sample the same tokens, so they run the same passes of the draft."""

    def __init__(self, target: StageRunner, programs: DraftPrograms, weights: Weights) -> None:
        borrowed = {key: target.weights[theirs] for key, theirs in programs.borrowed.items()}
        runner = StageRunner(programs, {**weights, **borrowed}, has_slots=False)
        self._target = target
        self._proposer = (
            EagleProposer(runner)
            if isinstance(programs, EaglePrograms)
            else DraftModelProposer(runner)
        )

    def compile(self, on_progress: OnProgress = ignore_progress) -> None:
        self._target.compile(on_progress)
        self._proposer.runner.compile(
            lambda activity, done, total: on_progress(f"{activity} the draft", done, total)
        )

    def warm_up(self) -> None:
        self._target.warm_up()
        step = self._target.largest_step()
        for chunk in step.chunks:
            has_room = len(chunk.token_ids) < self._target.plan.limits.max_model_len
            chunk.draft_request = DraftRequest(int(has_room), 0, [])
        self.launch(step, self.blank_inputs()).collect()

    def blank_inputs(self) -> HostTensors:
        return self._target.blank_inputs()

    def take_adapter(self, fill: LoadLoRA, factors: Factors) -> None:
        self._target.take_adapter(fill, factors)

    def prepare(self, chunks: Sequence[Chunk]) -> Prepared:
        return self._target.prepare(chunks)

    def launch(self, step: Prepared, inputs: HostTensors, earlier: Tokens | None = None) -> Launch:
        launch = self._target.launch(step, inputs, earlier)
        sampled_chunks = _sampled_chunks(step, launch.sampled, earlier)
        if not sampled_chunks:
            return launch
        self._proposer.runner.page_table = self._target.page_table
        order = sorted(sampled_chunks, key=lambda number: -sampled_chunks[number].wanted.count)
        passes = self._proposer.propose([sampled_chunks[number] for number in order], step, launch)
        vocabulary = range(self._target.plan.layout.config.vocab_size)

        def collect() -> list[Outcome]:
            outcomes, drafted = launch.collect(), [np.asarray(each).tolist() for each in passes]
            assert isinstance(outcomes, list)
            for row, number in enumerate(order):
                own = (tokens[row] for tokens in drafted[: sampled_chunks[number].wanted.count])
                outcomes[number].drafted = list(takewhile(vocabulary.__contains__, own))
            return outcomes

        return launch._replace(collect=collect)


def _sampled_chunks(
    step: Prepared, sampled: Tokens | None, earlier: Tokens | None
) -> dict[int, _SampledChunk]:
    """The chunks to draft for, by number. It waits for the target only to check draft tokens."""
    chunks = step.chunks
    tokens = np.asarray(sampled).tolist() if any(chunk.num_draft_tokens for chunk in chunks) else []
    sampled_chunks, first_row, rows = {}, 0, 0
    for number, chunk in enumerate(chunks):
        rows += chunk.logit_rows
        if chunk.draft_request is not None:
            wrong = chunk.num_draft_tokens - count_accepted(
                chunk, tokens[rows - chunk.logit_rows : rows]
            )
            standing = chunk.token_ids[: len(chunk.token_ids) - wrong]
            standing[0] = resolve(standing[0], earlier)
            newest = PENDING_TOKEN - max(rows - 1 - wrong, 0)
            sampled_chunks[number] = _SampledChunk(
                chunk,
                step.states[number].settings,
                chunk.draft_request,
                first_row,
                standing,
                newest,
            )
        first_row += len(chunk.token_ids)
    return sampled_chunks

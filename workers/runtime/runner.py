"""Runs one stage's steps. It works in one process, without Ray or sockets."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.stages import Compiled
from numpy.typing import NDArray

from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.kernels.batch import Samples
from workers.loading import global_arrays
from workers.loading.adapters import Factors
from workers.messages.steps import Chunk, LoadLoRA, Outcome, RequestSampling, Sampling
from workers.models.blocks import Tensors, Weights
from workers.runtime import sampler
from workers.runtime.batching import BatchShape, Ints, adapter_slots, page_updates, smallest_fit
from workers.runtime.lora_cache import LoraCpuCache, Shard
from workers.runtime.programs import StagePrograms
from workers.runtime.sampler import Tokens
from workers.runtime.transport import HostTensors
from workers.specs.backends import ceil_div
from workers.tables.lookups import Inputs, Lookups


class Prepared(NamedTuple):
    """All of a step's arguments that can be made before its inputs have come."""

    chunks: Sequence[Chunk]
    tokens: int
    size: int  # With padding.
    batch: Ints
    page_updates: list[Ints]
    states: list[sampler.SamplingState]  # By chunk, on the last stage.
    rows: list[sampler.Row]
    settings: NDArray[np.float32] | None  # For the rows, with padding. None if there are none.
    fills: Sequence[tuple[int, list[Shard]]]  # Slots to fill first.
    looked_up: Future[Inputs] | None


class Launch(NamedTuple):
    """A step that the device may still be working on."""

    # Waits, then gives the next stage's tensors or, on the last stage, the outcomes.
    collect: Callable[[], HostTensors | list[Outcome]]
    outputs: Tensors  # Of the layers.
    sampled: Tokens | None = None


class Runner(Protocol):
    """What a host needs of a `StageRunner`."""

    def compile(self, on_progress: OnProgress = ...) -> None: ...

    def warm_up(self) -> None: ...

    def blank_inputs(self) -> HostTensors: ...

    def take_adapter(self, fill: LoadLoRA, factors: Factors) -> None: ...

    def prepare(self, chunks: Sequence[Chunk]) -> Prepared: ...

    def launch(self, step: Prepared, inputs: HostTensors, earlier: Tokens | None) -> Launch: ...


class StageRunner:
    """Holds the weights, the caches and the compiled programs. A step never compiles."""

    def __init__(
        self,
        programs: StagePrograms,
        weights: Weights,
        lookups: Lookups | None = None,
        has_slots: bool = True,
    ) -> None:
        plan, mesh, constants = programs.plan, programs.mesh, programs.network.constants
        self.plan = plan
        self._programs = programs
        self.weights = {
            **weights,
            **{key: global_arrays.everywhere(values, mesh) for key, values in constants.items()},
            **{key: global_arrays.zeros(array, mesh) for key, array in programs.adapters.items()},
        }
        caches = {name: global_arrays.zeros(array, mesh) for name, array in programs.caches.items()}
        self._caches = jax.block_until_ready(caches)
        self._lookups = lookups
        arrays = programs.slot_arrays if has_slots else {}  # A draft is lent the target's table.
        by_slot = {name: global_arrays.zeros(array, mesh) for name, array in arrays.items()}
        self.page_table = by_slot.pop("page_table", None)
        self._penalties = list(by_slot.values())
        self._states = [sampler.SamplingState(RequestSampling())] * plan.limits.max_num_seqs
        self._shapes = {n: BatchShape.of(n, plan.limits) for n in programs.token_sizes}
        self._blank = {k: np.zeros(s.shape, s.dtype) for k, s in programs.inputs(0).items()}
        self._compiled: dict[tuple[str, int], Compiled] = {}
        self._lora_cache = LoraCpuCache(plan, mesh)
        self._fills: list[tuple[int, list[Shard]]] = []

    def compile(self, on_progress: OnProgress = ignore_progress) -> None:
        wanted = self._programs.every()
        for done, (lower, size) in enumerate(wanted):
            on_progress("compiling", done, len(wanted))
            self._compiled[lower.__name__, size] = lower(size).compile()
        on_progress("compiling", len(wanted), len(wanted))

    def warm_up(self) -> None:
        """Runs the largest step, to show that it fits beside the weights and the pool."""
        if self._programs.adapters:
            self.take_adapter(LoadLoRA(0, 0, []), {})
        self.launch(self.largest_step(), self._blank).collect()

    def largest_step(self) -> Prepared:
        limits = self.plan.limits
        seqs = limits.max_num_seqs
        length = min(limits.max_num_batched_tokens // seqs, limits.max_model_len)
        settings = Sampling(1.0, 2, 0.9, 0.1, repetition_penalty=1.1, logprobs=1)
        chunk = Chunk(
            [0] * length, 0, 0, 1, new_pages=bytes(4 * ceil_div(length, limits.page_size))
        )
        chunk.sampling = RequestSampling(settings, length, bytes(4 * length))
        chunk.grammar_mask = b"\xff" * 4 * ceil_div(self.plan.layout.config.vocab_size, 32)
        return self.prepare([chunk] * seqs, at_least=self._programs.token_sizes[-1])

    def blank_inputs(self) -> HostTensors:
        """Inputs that padding turns into zeros, for a step whose result nobody wants."""
        return self._blank

    def take_adapter(self, fill: LoadLoRA, factors: Factors) -> None:
        """It goes into its slot when the next step to be prepared is launched."""
        self._fills.append((fill.slot, self._lora_cache.take(fill, factors)))

    def prepare(self, chunks: Sequence[Chunk], at_least: int = 1, lead: int = 0) -> Prepared:
        """Packs a step. With a `lead`, its logits are for tokens that many positions later."""
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        size = smallest_fit(self._programs.token_sizes, max(tokens, at_least))
        states = [*map(self._state_of, chunks)] if self.plan.is_last else []
        rows, settings = sampler.logit_rows(chunks, states, lead) if states else [], None
        if rows:
            settings = sampler.row_settings(rows, smallest_fit(self._programs.row_sizes, len(rows)))
        fills, self._fills = self._fills, []
        batch = self._shapes[size].pack(chunks)
        looked_up = self._lookups.begin(chunks) if self._lookups else None
        pages = page_updates(chunks)
        return Prepared(
            chunks, tokens, size, batch, pages, states, rows, settings, fills, looked_up
        )

    def _state_of(self, chunk: Chunk) -> sampler.SamplingState:
        if chunk.sampling is not None:
            self._states[chunk.slot] = sampler.SamplingState(chunk.sampling)
        return self._states[chunk.slot]

    def call(self, program: str, size: int, *arguments: Any) -> jax.Array:
        """Runs a further program of the model's, which takes the weights first."""
        result: jax.Array = self._compiled[program, size](self.weights, *arguments)
        return result

    def launch(self, step: Prepared, inputs: HostTensors, earlier: Tokens | None = None) -> Launch:
        """Starts a step. Every host of the stage must launch the same steps in the same order.

        If any chunk has a pending token, the first and last stages need the `earlier` step's.
        """
        for slot, shards in step.fills:
            slots = {key: self.weights[key] for key in self._programs.adapters}
            adapter = self._lora_cache.place(shards)
            self.weights |= self._compiled["fill", 1](slots, adapter, np.int32(slot))
        for entries in step.page_updates:
            self.page_table = self._compiled["set_pages", 1](self.page_table, entries)
        padded: dict[str, Tokens]
        if self.plan.is_first:
            padded = {**self._blank, **inputs, **({} if earlier is None else {"sampled": earlier})}
        else:
            padded = {name: _pad_rows(tensor, step.size) for name, tensor in inputs.items()}
        if self._lookups and step.looked_up:
            found = self._lookups.finish(step.looked_up)
            padded |= {name: _pad_rows(rows, step.size) for name, rows in found.items()}
        outputs, self._caches = self._compiled["layers", step.size](
            self.weights, self._caches, padded, step.batch, self.page_table
        )
        if not self.plan.is_last:
            live = slice(step.tokens)
            return Launch(lambda: {k: np.asarray(t)[live] for k, t in outputs.items()}, outputs)

        samples = self._sample(step, outputs["hidden"], earlier)

        def collect() -> list[Outcome]:
            outputs["hidden"].block_until_ready()
            return sampler.read_outcomes(step.chunks, step.states, samples)

        return Launch(collect, outputs, None if samples is None else samples.tokens)

    def _sample(self, step: Prepared, hidden: jax.Array, earlier: Tokens | None) -> Samples | None:
        if step.settings is None:
            return None
        rows, size = step.rows, len(step.settings)
        live = adapted = np.array([len(rows)], np.int32)
        if self._programs.adapters:
            adapted = np.full(1 + size, -1, np.int32)
            adapted[0], adapted[1 : 1 + len(rows)] = (
                len(rows),
                adapter_slots([r.chunk for r in rows]),
            )
        weights = {key: self.weights[key] for key in self._programs.head_keys}
        logits = raw = self._compiled["head", size](weights, hidden, adapted)
        for update in sampler.penalty_updates(rows, earlier):
            self._penalties = self._compiled["set_penalties", 1](self._penalties, *update)
        if by_row := sampler.row_penalties(rows, size, self.plan.limits.max_draft_tokens):
            logits = self._compiled["penalize", size](logits, self._penalties, *by_row)
        if (masks := sampler.row_masks(rows, size, logits.shape[1])) is not None:
            logits = self._compiled["mask", size](logits, masks)
        samples: Samples = self._compiled["sample", size](raw, logits, step.settings, live)
        return samples


def _pad_rows(tensor: NDArray[Any], rows: int) -> NDArray[Any]:
    if len(tensor) == rows:
        return tensor
    padded = np.zeros((rows, *tensor.shape[1:]), tensor.dtype)
    padded[: len(tensor)] = tensor
    return padded

"""A stage's programs. The same definitions are compiled to serve and to check a TPU topology."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape
from jax.dtypes import canonicalize_dtype
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from workers.errors import ServingError
from workers.kernels.batch import Samples
from workers.kernels.plain import Kernels
from workers.kernels.plain_sampling import SETTINGS
from workers.loading.global_arrays import describe
from workers.messages.startup import StagePlan
from workers.messages.steps import PENDING_TOKEN
from workers.models.blocks import Tensors, Weights
from workers.models.decoder import Decoder, Network
from workers.runtime.batching import ENTRIES_PER_CALL, BatchShape
from workers.specs.adapter_sites import adapter_arrays, one_adapter
from workers.specs.backends import ceil_div
from workers.specs.tables import table_arrays, table_inputs

_COMPILER_OPTIONS: dict[str, dict[str, str | bool]] = {
    # Left to itself, the compiler for tpu7x tiles bf16 differently inside the scan than outside,
    # and so copies every layer's weights on every step.
    "tpu": {"xla_tpu_control_large_2nd_minor_layout_for_x16": "false"},
    # Hosts that share out the tuning would wait for ever on one that had the program in its cache.
    "gpu": {"xla_gpu_shard_autotuning": False},
}


class StagePrograms:
    """Lowers each program from shapes alone, so it needs neither weights nor real devices.

    Only weights and caches are sharded. Everything else is the same on every device.
    """

    def __init__(
        self, plan: StagePlan, mesh: Mesh, kernels: Kernels, network: Network | None = None
    ) -> None:
        self.plan = plan
        self.mesh = mesh
        self.kernels = kernels
        layout, limits = plan.layout, plan.limits
        self.token_sizes = layout.backend.buckets(limits.max_num_batched_tokens)
        row_sizes = layout.backend.buckets(limits.max_logit_rows)
        self.row_sizes, self.most_rows = row_sizes if plan.is_last else (), row_sizes[-1]
        self.caches = layout.caches(
            plan.layers, limits.num_pages, limits.page_size, limits.state_slots
        )
        self.slot_arrays = limits.slot_arrays(layout.config.vocab_size, plan.is_last)
        self.adapters = adapter_arrays(
            layout, plan.layers, limits.adapter_slots, limits.adapter_rank
        )
        self.borrowed: dict[str, str] = {}  # Another model's keys, for weights that this shares.
        arrays = layout.arrays(plan.layers) | table_arrays(layout, plan.layers) | self.adapters
        self._weights = {key: describe(array, mesh) for key, array in arrays.items()}
        self.network = network or _build_network(kernels, mesh, plan)
        self.head_keys = [*self.network.head_keys, *self.adapters]
        for key, values in self.network.constants.items():
            self._weights[key] = self._everywhere(values.shape, canonicalize_dtype(values.dtype))

    def every(self) -> list[tuple[Callable[[int], Lowered], int]]:
        """Each program that the stage needs, as a method of this class and a size."""
        by_rows = (self.head, self.penalize, self.mask, self.sample)
        return [
            *((self.layers, size) for size in self.token_sizes),
            *((lower, size) for size in self.row_sizes for lower in by_rows),
            (self.set_pages, 1),
            *([(self.set_penalties, 1)] if self.plan.is_last else []),
            *([(self.fill, 1)] if self.adapters else []),
        ]

    def inputs(self, tokens: int) -> dict[str, Shape]:
        """What the stage takes from the one before it (the first, from the last), and of tables."""
        layout, carried = self.plan.layout, self.network.carried
        inputs = {name: ((tokens, *rest), str(layout.dtype)) for name, rest in carried.items()}
        if self.plan.is_first:
            inputs = {"sampled": ((self.most_rows,), "int32")}
        for name, (length, dtype) in table_inputs(layout, self.plan.layers).items():
            inputs[name] = ((tokens, length), dtype)
        return {name: self._everywhere(*each) for name, each in inputs.items()}

    def layers(self, tokens: int) -> Lowered:
        """(weights, caches, inputs, packed batch, page table) -> (outputs, caches); donates them.

        The last stage keeps only the rows that need logits, in an array of one fixed size, so that
        its other programs do not depend on the number of tokens.
        """
        plan, shape = self.plan, BatchShape.of(tokens, self.plan.limits)

        def run_layers(
            weights: Weights, caches: Tensors, inputs: Tensors, packed: jax.Array, table: jax.Array
        ) -> tuple[Tensors, Tensors]:
            batch = shape.unpack(packed, table)
            if plan.is_first:
                batch = batch._replace(token_ids=_fill_pending(batch.token_ids, inputs["sampled"]))
            outputs, caches = self.network.layers(weights, caches, inputs, batch)
            if plan.is_last:
                padding = [(0, self.most_rows - shape.logit_rows), (0, 0)]
                outputs["hidden"] = jnp.pad(outputs["hidden"][batch.logit_rows], padding)
            return outputs, caches

        caches = {name: describe(array, self.mesh) for name, array in self.caches.items()}
        metadata = (self._everywhere((shape.size,), "int32"), *self._of_slots("page_table"))
        arguments = (self._weights, caches, self.inputs(tokens), *metadata)
        specs = (PartitionSpec(), {name: each.sharding.spec for name, each in caches.items()})
        return self._lower(run_layers, arguments, self.network.per_device, specs, donate=1)

    def head(self, rows: int) -> Lowered:
        """(head weights, hidden, live rows and then each row's adapter slot, if any) -> logits"""

        def run_head(weights: Weights, hidden: jax.Array, live: jax.Array) -> jax.Array:
            return self.network.head(weights, hidden[:rows], live[:1], live[1:])

        weights = {key: self._weights[key] for key in self.head_keys}
        shape = (self.most_rows, self.network.head_inputs)
        hidden, live = (
            self._everywhere(shape, self.plan.layout.dtype),
            self._everywhere((1 + rows * bool(self.adapters),), "int32"),
        )
        return self._lower(run_head, (weights, hidden, live), self.network.per_device)

    def set_pages(self, _: int) -> Lowered:
        """(page table, [slots, places, pages]) -> page table; donates it."""

        def run_set_pages(table: jax.Array, entries: jax.Array) -> jax.Array:
            return table.at[entries[0], entries[1]].set(entries[2], mode="drop")

        entries = self._everywhere((3, ENTRIES_PER_CALL), "int32")
        return self._lower(run_set_pages, (*self._of_slots("page_table"), entries), donate=0)

    def set_penalties(self, _: int) -> Lowered:
        """(penalties, a slot to clear, [slots, tokens, flags], amounts) -> penalties; donates."""

        def run_set_penalties(
            penalties: list[jax.Array], cleared: jax.Array, entries: jax.Array, amounts: jax.Array
        ) -> list[jax.Array]:
            return [
                array.at[cleared]
                .set(0, mode="drop")
                .at[entries[0], entries[1]]
                .set(values.astype(array.dtype), mode="drop")
                for array, values in zip(penalties, (amounts, entries[2]), strict=True)
            ]

        entries = self._everywhere((3, ENTRIES_PER_CALL), "int32")
        amounts = self._everywhere((ENTRIES_PER_CALL,), "float32")
        penalties, cleared = self._of_slots("amounts", "occurred"), self._everywhere((), "int32")
        return self._lower(run_set_penalties, (penalties, cleared, entries, amounts), donate=0)

    def penalize(self, rows: int) -> Lowered:
        """(logits, penalties, and what `sampler.row_penalties` gives) -> logits"""

        def run_penalize(
            logits: jax.Array, penalties: list[jax.Array], ints: jax.Array, floats: jax.Array
        ) -> jax.Array:
            amounts, occurred = (a.at[ints[:, 0]].get(mode="fill", fill_value=0) for a in penalties)
            drafted = (jnp.arange(rows)[:, None], ints[:, 1:])
            amounts = amounts.at[drafted].set(floats[:, 1:], mode="drop")
            factor = jnp.where(occurred.at[drafted].set(1, mode="drop"), floats[:, :1], 1)
            return jnp.where(logits > 0, logits / factor, logits * factor) - amounts

        shape = (rows, 1 + self.plan.limits.max_draft_tokens)
        by_row = [self._everywhere(shape, kind) for kind in ("int32", "float32")]
        penalties = self._of_slots("amounts", "occurred")
        return self._lower(run_penalize, (self._logits(rows), penalties, *by_row))

    def mask(self, rows: int) -> Lowered:
        """(logits, a bit for each token that is allowed) -> logits"""

        def run_mask(logits: jax.Array, words: jax.Array) -> jax.Array:
            bits = words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
            return jnp.where(bits.reshape(rows, -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)

        logits = self._logits(rows)
        words = self._everywhere((rows, ceil_div(logits.shape[1], 32)), "uint32")
        return self._lower(run_mask, (logits, words))

    def sample(self, rows: int) -> Lowered:
        """(raw logits, penalized logits, settings, live rows) -> Samples

        The tokens have one fixed size, so that they can be an input of any step.
        """

        def run_sample(*arguments: jax.Array) -> Samples:
            samples = self.kernels.sample(*arguments)
            return samples._replace(tokens=jnp.pad(samples.tokens, (0, self.most_rows - rows)))

        settings = self._everywhere((rows, len(SETTINGS)), "float32")
        logits, live = self._logits(rows), self._everywhere((1,), "int32")
        return self._lower(run_sample, (logits, logits, settings, live))

    def fill(self, slots: int) -> Lowered:
        """(all slots, one adapter, its slot) -> all slots; donates them."""

        def run_fill(arrays: Weights, adapter: Weights, slot: jax.Array) -> Weights:
            return {key: array.at[:, slot].set(adapter[key]) for key, array in arrays.items()}

        plan, arrays = self.plan, {key: self._weights[key] for key in self.adapters}
        one = one_adapter(plan.layout, plan.layers, plan.limits.adapter_rank)
        adapter = {key: describe(array, self.mesh) for key, array in one.items()}
        arguments = (arrays, adapter, self._everywhere((), "int32"))
        specs = {key: array.sharding.spec for key, array in arrays.items()}
        return self._lower(run_fill, arguments, out_specs=specs, donate=0)

    def _of_slots(self, *names: str) -> list[Shape]:
        return [describe(self.slot_arrays[name], self.mesh) for name in names]

    def _logits(self, rows: int) -> Shape:
        return self._everywhere((rows, self.plan.layout.config.vocab_size), "float32")

    def _everywhere(self, shape: tuple[int, ...], dtype: Any) -> Shape:
        return Shape(shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec()))

    def _lower(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        per_device: bool = True,
        out_specs: Any = None,
        donate: int | None = None,
    ) -> Lowered:
        out_specs = out_specs or PartitionSpec()
        if per_device:
            in_specs = jax.tree.map(lambda argument: argument.sharding.spec, arguments)
            function = jax.shard_map(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), out_specs)
        options = _COMPILER_OPTIONS.get(self.mesh.devices.flat[0].platform)
        # With the weights that it does not use, the compiler sees all that a device has to hold.
        jitted = jax.jit(
            function,
            out_shardings=shardings,
            donate_argnums=donate,
            keep_unused=True,
            compiler_options=options,
        )
        return jitted.lower(*arguments)


def _fill_pending(token_ids: jax.Array, sampled: jax.Array) -> jax.Array:
    # A row without finite logits gave -1. Its request has failed, so any token will do.
    known = jnp.maximum(sampled.take(PENDING_TOKEN - token_ids, mode="clip"), 0)
    return jnp.where(token_ids <= PENDING_TOKEN, known, token_ids)


def _build_network(kernels: Kernels, mesh: Mesh, plan: StagePlan) -> Network:
    if plan.layout.config.vllm is None:
        return Decoder(kernels, plan.layout, plan.layers, plan.limits)
    try:
        from workers.vllm_backend.network import VllmNetwork
    except ImportError as error:
        raise ServingError(
            f"this model needs Sliceway's [vllm] extra on every host: {error}"
        ) from error
    return VllmNetwork(kernels, plan.layout, mesh, plan.layers)

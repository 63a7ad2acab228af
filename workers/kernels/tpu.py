"""The kernels for TPU: JAX's Pallas ragged paged attention, our grouped matmul, and XLA.

Our matmul takes groups of rows, each with its own matrix of a stack.
The rows are cut into blocks. The grid visits each pair of a block and a group that share rows, in
order. A block of a matrix spans all its inputs, so it is fetched once however many visits use it,
and a matrix without rows is not fetched at all. 8-bit values are widened only in vector memory.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from workers.kernels.batch import Batch, Routes
from workers.kernels.matrix import Matrix, ScaledMatrix
from workers.kernels.plain import Kernels
from workers.specs.backends import LANES, ceil_div, round_up
from workers.specs.mixers import AttentionSpec

# The smallest vector memory since v5e has 64 MiB. None of these has been tuned on a chip.
VMEM_LIMIT_BYTES = 48 << 20
_BLOCKS_BYTES = 32 << 20  # The rest is for the compiler's own temporaries.
_MATRIX_BLOCK_BYTES = 4 << 20  # Nothing overlaps the first fetch, so it should be short.
_MAX_RESULTS_PER_BLOCK = 128 * 1024
_SUBLANES = 16  # Of bf16.
# The compiler unrolls each product, so its time goes with the size of the loop's body.
_INPUTS_PER_TURN = 512
_MAX_PRODUCTS_PER_TURN = 16


@dataclass(frozen=True)
class Blocks:
    """How the kernel cuts up a product."""

    rows: int
    outputs: int
    piece: int  # The inputs in one product: a tile of scales, if there are several.
    turn: int  # The inputs in one turn of the loop: whole pieces, and whole rows of lanes.
    # XLA stores a matrix as [inputs, outputs] if that needs less padding. The kernel then takes it
    # so, which costs nothing, where any other order would copy the stack.
    transposed: bool


class _Visits(NamedTuple):
    """The grid's second axis, in scalar memory."""

    groups: Array  # [most visits]
    shifts: Array  # [G] A visit's number, plus its group's shift, is its block of rows.
    bounds: Array  # [G + 1] Where each group's rows begin; then their number.
    base: Array  # [1] The first group's place in the stack.


def choose_blocks(rows: int, groups: int, weight: Matrix, dtype: str) -> Blocks | None:
    """The block sizes for a product; None if the kernel cannot take its shape, or the chip."""
    outputs, inputs = weight.values.shape[-2:]
    piece = inputs // weight.tiles if weight.tiles > 1 else _INPUTS_PER_TURN
    turn = math.lcm(piece, LANES)
    if rows % _SUBLANES or inputs % _SUBLANES or piece % _SUBLANES:
        return None
    if min(turn, inputs) > _MAX_PRODUCTS_PER_TURN * piece:
        return None
    if (chip := _target()) and chip.vmem_capacity_bytes < VMEM_LIMIT_BYTES:
        return None
    turn *= max(1, min(_INPUTS_PER_TURN, 4 * piece) // turn)
    transposed = round_up(outputs, LANES) * inputs < round_up(inputs, LANES) * outputs

    # What each row and each output brings into vector memory, with its scales.
    lanes, scales = round_up(inputs, LANES), 4 * round_up(weight.tiles, LANES)
    row_bytes = lanes * jnp.dtype(dtype).itemsize + scales
    output_bytes = lanes * weight.values.dtype.itemsize + 4 * weight.tiles
    # Each group that has a row in a block pays for the whole block.
    for height in (256, 128, 64, 32) if rows >= 256 * groups else (128, 64, 32):
        height = min(height, rows)
        widest = min(_MATRIX_BLOCK_BYTES // output_bytes, _MAX_RESULTS_PER_BLOCK // max(height, 64))
        for most in (max(widest // LANES, 2), 1):
            width = round_up(ceil_div(outputs, ceil_div(outputs, most * LANES)), LANES)
            # Every block has two buffers.
            if 2 * (height * row_bytes + width * (output_bytes + 4 * height)) <= _BLOCKS_BYTES:
                return Blocks(height, width, piece, turn, transposed)
    return None


def multiply_groups(
    x: Array, weight: Matrix, sizes: Array, base: Array, dtype: str, blocks: Blocks
) -> Array:
    """[rows, inputs] -> [rows, outputs] in float32. Group g has `sizes[g]` rows, and the matrix
    `base + g` of the stack. Rows after the last group may hold anything, before and after.
    """
    _, outputs, inputs = weight.values.shape
    visits, count = _plan_visits(sizes, base, len(x), blocks.rows)

    def of_rows(column: Any, visit: Any, visits: _Visits) -> tuple[Any, Any]:
        return visit + visits.shifts[visits.groups[visit]], 0

    def of_result(column: Any, visit: Any, visits: _Visits) -> tuple[Any, Any]:
        return of_rows(column, visit, visits)[0], column

    def by_outputs(array: Array, last: bool) -> tuple[Array, pl.BlockSpec]:
        """A block of one of a stack, whose outputs are on the last axis or the one before."""

        def place(column: Any, visit: Any, visits: _Visits) -> tuple[Any, ...]:
            return visits.base[0] + visits.groups[visit], *((0, column) if last else (column, 0))

        shape = (array.shape[1], blocks.outputs) if last else (blocks.outputs, inputs)
        # XLA would fetch all of a stack that fits into vector memory, and do so in every layer.
        stack = pltpu.with_memory_space_constraint(array, pltpu.HBM)
        return stack, pl.BlockSpec((None, *shape), place)

    def by_rows(array: Array) -> tuple[Array, pl.BlockSpec]:
        return array, pl.BlockSpec((blocks.rows, array.shape[1]), of_rows)

    values = weight.values.swapaxes(1, 2) if blocks.transposed else weight.values
    operands = {"x": by_rows(x.astype(dtype)), "values": by_outputs(values, blocks.transposed)}
    if isinstance(weight, ScaledMatrix):
        operands["scales"] = by_outputs(weight.scales, last=True)
        if weight.scheme.activations:
            quantized = weight.quantize_inputs(x)
            operands |= {"x": by_rows(quantized.qvalue), "x_scales": by_rows(quantized.scale)}

    # bf16 holds every 8-bit value exactly, so widening them changes only the speed.
    item, chip = operands["x"][0].dtype, _target()
    if item.itemsize == 1 and (blocks.piece % LANES or not _multiplies(chip, item)):
        item = jnp.dtype(jnp.bfloat16)
    product: Array = pl.pallas_call(
        partial(_visit, blocks, weight.tiles, item),
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(ceil_div(outputs, blocks.outputs), count),
            in_specs=[{name: spec for name, (_, spec) in operands.items()}],
            out_specs=pl.BlockSpec((blocks.rows, blocks.outputs), of_result),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_LIMIT_BYTES
        ),
        name="grouped_matmul",
    )(visits, {name: array for name, (array, _) in operands.items()})
    return product


def _target() -> pltpu.TpuInfo | None:
    """The chip of the mesh that is being compiled for, which need not be here."""
    return pltpu.get_tpu_info() if pltpu.is_tpu_device() else None


def _multiplies(chip: pltpu.TpuInfo | None, item: Any) -> bool:
    return chip is None or chip.is_matmul_supported(item, item)


def _plan_visits(sizes: Array, base: Array, rows: int, height: int) -> tuple[_Visits, Array]:
    """The visits and their number. Without any rows there is still one, which stores nothing."""
    bounds = jnp.pad(jnp.cumsum(sizes), (1, 0))
    first = bounds[:-1] // height
    counts = jnp.where(sizes > 0, (bounds[1:] - 1) // height - first + 1, 0)
    ends = jnp.cumsum(counts)
    # One spare, because the pipeline works out the next visit's blocks ahead of time.
    numbers = jnp.arange(ceil_div(rows, height) + len(sizes))
    groups = jnp.sum(ends[:-1] <= numbers[:, None], axis=1, dtype=jnp.int32)
    visits = _Visits(groups, first - (ends - counts), bounds, base.reshape(1))
    return visits, jnp.maximum(ends[-1], 1)


def _visit(
    blocks: Blocks, tiles: int, item: Any, visits: _Visits, refs: dict[str, Any], out: Any
) -> None:
    """The kernel: a block of rows, times a block of one group's matrix, in the type `item`."""
    inputs, axis = refs["x"].shape[1], 0 if blocks.transposed else 1
    precision = lax.Precision.HIGHEST if item == jnp.float32 else lax.Precision.DEFAULT
    accumulator = jnp.int32 if item == jnp.int8 else jnp.float32

    def scaled(product: Array, tile: Any) -> Array:
        if "scales" in refs:
            product *= refs["scales"][pl.ds(tile, 1), :]
        if "x_scales" in refs:
            # A lane cannot be indexed by a variable.
            every = refs["x_scales"][...]
            here = lax.broadcasted_iota(jnp.int32, every.shape, 1) == tile
            product *= jnp.where(here, every, 0).sum(axis=1, keepdims=True)
        return product

    def add_turn(number: Any, total: Array, length: int = blocks.turn) -> Array:
        start = number * blocks.turn
        span = pl.ds(start if isinstance(start, int) else pl.multiple_of(start, LANES), length)
        x = refs["x"][:, span].astype(item)
        values = (refs["values"][:, span] if axis else refs["values"][span, :]).astype(item)
        for n, left in enumerate(range(0, length, blocks.piece)):
            right = min(left + blocks.piece, length)
            pair = x[:, left:right], lax.slice_in_dim(values, left, right, axis=axis)
            product = lax.dot_general(*pair, (((1,), (axis,)), ((), ())), precision, accumulator)
            product = product.astype(jnp.float32)
            tile = number * (blocks.turn // blocks.piece) + n
            total += scaled(product, tile) if tiles > 1 else product
        return total

    turns, rest = divmod(inputs, blocks.turn)
    total = jnp.zeros(out.shape, jnp.float32)
    total = lax.fori_loop(0, turns, add_turn, total) if turns else total
    total = add_turn(turns, total, rest) if rest else total
    total = total if tiles > 1 else scaled(total, 0)

    # The visits to a block of rows follow each other, so it stays in vector memory between them.
    visit = pl.program_id(1)
    group = visits.groups[visit]
    top = (visit + visits.shifts[group]) * blocks.rows
    row = top + lax.broadcasted_iota(jnp.int32, out.shape, 0)
    own = (visits.bounds[group] <= row) & (row < visits.bounds[group + 1])
    out[...] = jnp.where(own, total, out[...])


# The kernel's default block sizes look at the local device, which an ahead-of-time compile lacks.
# These fit the vector memory of every generation. They have not been tuned on a chip.
_QUERIES_PER_BLOCK = 32
_KV_BYTES_PER_BLOCK = 1 << 20
_MAX_KEYS_PER_BLOCK = 1024


@dataclass(frozen=True)
class TpuKernels(Kernels):
    name = "Pallas"

    def matmul(self, x: Array, weight: Matrix, features: int, rows: Array) -> Array:
        # XLA fuses the widening of a matrix into its product only if it has one tile of scales.
        blocks = weight.tiles > 1 and choose_blocks(len(x), 1, weight, self.sharding.dtype)
        if not blocks:
            return super().matmul(x, weight, features, rows)
        if (depth := weight.depth) is None:
            weight, depth = jax.tree.map(lambda array: array[None], weight), jnp.int32(0)
        return multiply_groups(x, weight, jnp.array([len(x)]), depth, self.sharding.dtype, blocks)

    def grouped_matmul(
        self, x: Array, weight: Matrix, features: int, routes: Routes, base: Array
    ) -> Array:
        blocks = choose_blocks(len(x), len(routes.sizes), weight, self.sharding.dtype)
        if not blocks:
            return super().grouped_matmul(x, weight, features, routes, base)
        return multiply_groups(x, weight, routes.sizes, base, self.sharding.dtype, blocks)

    def pallas_arguments(
        self, queries: Array, pool: Array, batch: Batch, first_page: Array, spec: AttentionSpec
    ) -> tuple[tuple[Array, ...], dict[str, Any]]:
        """The arguments that the kernel shares with its reference function."""
        table, kv_lens, page_size = batch.page_table[batch.slots], batch.kv_lens, pool.shape[1]
        if spec.window:
            # The kernel reads from a sequence's first page on. Those behind the window may be
            # another request's by now, so it is shown a sequence that begins after them.
            begins = kv_lens - jnp.diff(batch.query_starts)
            skipped = jnp.maximum(begins - spec.window + 1, 0) // page_size
            width = min(ceil_div(spec.window + len(queries), page_size) + 1, table.shape[1])
            table = jnp.take_along_axis(table, skipped[:, None] + jnp.arange(width), 1, mode="clip")
            kv_lens -= skipped * page_size
        arrays = (queries, pool, kv_lens, table + first_page, batch.query_starts, batch.num_seqs)
        options = {"sm_scale": spec.score_scale, "sliding_window": spec.window}
        # Only if it has scales does the kernel widen fp8. The real ones are applied around it.
        scales = {"k_scale": 1.0, "v_scale": 1.0} if self.sharding.kv_is_fp8 else {}
        return arrays, options | scales | {"soft_cap": spec.cap}

    def _attend(
        self, queries: Array, pool: Array, batch: Batch, first_page: Array, spec: AttentionSpec
    ) -> Array:
        if queries.shape[2] > LANES and pool.dtype == jnp.float32:  # See `heads_per_page`.
            return super()._attend(queries, pool, batch, first_page, spec)
        arrays, options = self.pallas_arguments(queries, pool, batch, first_page, spec)
        _, page_size, heads, head_dim = pool.shape
        token_bytes = heads * head_dim * pool.dtype.itemsize
        keys = min(_MAX_KEYS_PER_BLOCK, max(128, _KV_BYTES_PER_BLOCK // token_bytes))
        out = ragged_paged_attention(
            *arrays,
            **options,
            num_kv_pages_per_block=min(max(1, keys // page_size), arrays[3].shape[1]),
            num_queries_per_block=min(_QUERIES_PER_BLOCK, len(queries)),
            vmem_limit_bytes=VMEM_LIMIT_BYTES,
        )
        # The kernel leaves its padding rows uninitialised.
        live = jnp.arange(len(queries)) < batch.num_tokens[0]
        return jnp.where(live[:, None, None], out, 0).astype(jnp.float32)

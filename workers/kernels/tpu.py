"""The kernels for TPU: JAX's Pallas ragged paged attention, our grouped matmul, and XLA."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from workers.kernels.batch import Batch, Routes
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.kernels.tpu_grouped import VMEM_LIMIT_BYTES, choose_blocks, multiply_groups
from workers.specs.backends import LANES
from workers.specs.mixers import AttentionSpec

# The kernel's default block sizes look at the local device, which an ahead-of-time compile lacks.
# These fit the vector memory of every generation. They have not been tuned on a chip.
_QUERIES_PER_BLOCK = 32
_KV_BYTES_PER_BLOCK = 1 << 20
_MAX_KEYS_PER_BLOCK = 1024


@dataclass(frozen=True)
class TpuKernels(Kernels):
    @property
    def name(self) -> str:
        return "Pallas"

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
        self,
        queries: Array,
        pool: Array,
        batch: Batch,
        first_page: Array,
        spec: AttentionSpec,
    ) -> tuple[tuple[Array, ...], dict[str, Any]]:
        """The arguments that the kernel shares with its reference function."""
        table = batch.page_table[batch.slots] + first_page
        arrays = (queries, pool, batch.kv_lens, table, batch.query_starts, batch.num_seqs)
        options = {
            "sm_scale": spec.score_scale,
            "sliding_window": spec.window,
            "soft_cap": spec.cap,
        }
        # Only if it has scales does the kernel widen fp8. The real ones are applied around it.
        return arrays, options | (
            {"k_scale": 1.0, "v_scale": 1.0} if self.sharding.kv_is_fp8 else {}
        )

    def _attend(
        self,
        queries: Array,
        pool: Array,
        batch: Batch,
        first_page: Array,
        spec: AttentionSpec,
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
            num_kv_pages_per_block=min(max(1, keys // page_size), batch.page_table.shape[1]),
            num_queries_per_block=min(_QUERIES_PER_BLOCK, len(queries)),
            vmem_limit_bytes=VMEM_LIMIT_BYTES,
        )
        # The kernel leaves its padding rows uninitialised.
        live = jnp.arange(len(queries)) < batch.num_tokens[0]
        return jnp.where(live[:, None, None], out, 0).astype(jnp.float32)

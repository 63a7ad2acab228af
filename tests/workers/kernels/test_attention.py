"""Attention, judged by the reference function that JAX ships with its Pallas kernel."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as pallas

from tests.support.kernels import kernels_for
from workers.kernels.tpu import TpuKernels
from workers.messages import Chunk
from workers.runtime.batching import BatchShape

SHAPE = BatchShape(tokens=224, seqs=5, pages_per_seq=14)
PAGES, FIRST_PAGE = 60, 60  # The second of two layers.
# (tokens before, new tokens) of each sequence: prefills; then a decode, chunks and a new prompt.
STEPS = [[(0, 150), (0, 16), (0, 31)], [(150, 1), (16, 70), (31, 2), (0, 1)]]


@dataclass(frozen=True)
class PallasReference(TpuKernels):
    """Our TPU path, with the kernel's own checks and reference function in place of the kernel."""

    def _attend(self, queries, pool, batch, first_page, window):
        arrays, options = self.pallas_arguments(queries, pool, batch, first_page, window)
        pallas.dynamic_validate_inputs(*arrays, **options)
        return pallas.ref_ragged_paged_attention(*arrays, **options)


def run_steps(kernels, attention, window):
    """Each sequence's q, k and v, and what attention gave for them over all steps."""
    layout, rng = kernels.layout, np.random.default_rng(0)
    heads = layout.query_heads + 2 * layout.kv_heads
    data = rng.standard_normal((4, 160, heads, layout.head_dim), np.float32)
    data = data.astype(layout.dtype).astype(np.float32)
    tables = rng.permutation(PAGES)[:56].reshape(4, 14).astype(np.int32)
    array = layout.kv_pool(2 * PAGES, 16)
    # Pages hold old data, which here is all NaN.
    pool = jnp.asarray(np.full(array.nbytes, 0xFF, np.uint8).view(array.dtype).reshape(array.shape))
    outputs = [[] for _ in data]
    for step in STEPS:
        chunks = [Chunk([0] * n, start, tables[s].tobytes()) for s, (start, n) in enumerate(step)]
        batch = SHAPE.unpack(*map(jnp.asarray, SHAPE.pack(chunks)))
        qkv = np.full((SHAPE.tokens, heads, layout.head_dim), np.nan, np.float32)
        rows = np.concatenate([data[s, start : start + n] for s, (start, n) in enumerate(step)])
        qkv[: len(rows)] = rows
        out, pool = attention(qkv, pool, batch, jnp.int32(FIRST_PAGE), window)
        for s, (begin, end) in enumerate(
            zip(batch.query_starts, batch.query_starts[1:], strict=False)
        ):
            if s < len(step):
                outputs[s].append(np.asarray(out, np.float32)[begin:end])
    return data, [np.concatenate(parts) for parts in outputs]


def assert_matches_torch(kernels, attention, window):
    layout = kernels.layout
    for qkv, found in zip(*run_steps(kernels, attention, window), strict=True):
        sizes = [layout.query_heads, layout.kv_heads, layout.kv_heads]
        q, k, v = torch.tensor(qkv[: len(found)]).transpose(0, 1).split(sizes)
        distance = torch.arange(len(found))[:, None] - torch.arange(len(found))
        mask = (distance >= 0) & (distance < (window or len(found)))
        expected = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=layout.config.head_dim**-0.5, enable_gqa=True
        )
        np.testing.assert_allclose(found, expected.transpose(0, 1), atol=2e-5)


@pytest.mark.parametrize("window", [None, 21])
def test_our_pages_and_metadata_mean_what_the_pallas_kernel_takes_them_to(window):
    kernels = PallasReference(
        kernels_for("tpu", num_attention_heads=6, num_key_value_heads=3, head_dim=64).layout
    )
    assert_matches_torch(kernels, kernels.attention, window)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), [(9, 3, 64, None), (2, 2, 2, 1), (14, 2, 80, 21)]
)
def test_attention_of_any_shape(choice, dtype, heads, kv_heads, head_dim, window):
    kernels = kernels_for(
        choice, dtype, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim
    )
    assert_matches_torch(kernels, jax.jit(kernels.attention, static_argnums=4), window)


def test_a_page_outside_the_pool_is_refused_and_not_written():
    kernels = kernels_for("portable")
    array = kernels.layout.kv_pool(4, 16)
    batch = SHAPE.unpack(*SHAPE.pack([Chunk([0], 0, np.int32(4).tobytes())]))
    attention = jax.jit(partial(kernels.attention, window=None))
    qkv = np.zeros((SHAPE.tokens, 8, 16), np.float32)
    with pytest.raises(Exception, match="outside the KV pool"):
        jax.block_until_ready(attention(qkv, np.zeros(array.shape, array.dtype), batch, 0))

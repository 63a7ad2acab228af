"""Checks the fast kernels against their plain references, on the device that will serve."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workers.errors import ServingError
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.loading.transforms import pack_panels
from workers.messages import Chunk
from workers.runtime.batching import BatchShape

_TOKENS, _INPUTS, _FEATURES = 32, 70, 90
_TOLERANCE = 0.05  # Far above rounding in bf16, and far below any real fault.


def check_kernels(kernels: Kernels, page_size: int) -> None:
    if type(kernels) is Kernels:
        return
    layout = kernels.layout
    reference = Kernels(replace(layout, style="plain") if layout.style == "native" else layout)
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    weight = (normal(_FEATURES, _INPUTS) / 8).astype(layout.dtype)
    heads = layout.query_heads + 2 * layout.kv_heads
    data = {
        "x": normal(_TOKENS, _INPUTS),
        "qkv": normal(2, _TOKENS, heads, layout.head_dim),
        "angles": normal(2, _TOKENS, layout.head_dim // 2),
        "settings": np.tile(np.array([0.8, 9, 0.9, 0.05, 0.5, 1], np.float32), (_TOKENS, 1)),
    }
    # Two prompts; then one of them decodes beside the other's second chunk.
    shape, first, second = BatchShape(_TOKENS, 2, 4), [3, 1, 4, 6], [0, 5, 2, 7]
    steps = [
        shape.pack([_chunk(0, 20, first), _chunk(0, 12, second)]),
        shape.pack([_chunk(20, 1, first), _chunk(12, 31, second)]),
    ]

    def results_of(which: Kernels) -> dict[str, Any]:
        matrix = pack_panels(weight) if which.layout.style == "native" else weight
        exercise = jax.jit(partial(_exercise, which, shape, page_size))
        found: dict[str, Any] = jax.device_get(exercise(data, matrix, steps))
        return found

    expected = results_of(reference)
    for name, found in results_of(kernels).items():
        if not np.allclose(found, expected[name], rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ServingError(
                f"the {name} kernel of {kernels.name} disagrees with its reference by "
                f"{np.abs(found - expected[name]).max():.3g}. Start with --kernels jax."
            )


def _chunk(start: int, count: int, pages: list[int]) -> Chunk:
    return Chunk([0] * count, start, np.array(pages, np.int32).tobytes())


def _exercise(
    kernels: Kernels,
    shape: BatchShape,
    page_size: int,
    data: dict[str, jax.Array],
    weight: jax.Array,
    steps: list[tuple[jax.Array, jax.Array]],
) -> dict[str, jax.Array]:
    x, rows = data["x"], jnp.array([_TOKENS])
    array = kernels.layout.kv_pool(9, page_size)

    def step(pool: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        qkv, batch = inputs
        mixed, pool = kernels.attention(qkv, pool, shape.unpack(*batch), jnp.int32(1), None)
        return pool, mixed

    batches = [jnp.stack(arrays) for arrays in zip(*steps, strict=True)]
    _, mixed = jax.lax.scan(step, jnp.zeros(array.shape, array.dtype), (data["qkv"], batches))
    cos, sin = data["angles"]
    return {
        "attention": mixed,
        "matmul": kernels.matmul(x, Matrix(weight), _FEATURES, rows),
        "norm": kernels.rms_norm(x, x[0], _INPUTS, rows),
        "swiglu": kernels.swiglu(x, rows),
        "add": kernels.add(x, x[::-1], rows, rounded=True),
        "rotary": kernels.rotate(data["qkv"][0], cos, sin, rows),
        "sampling": kernels.sample(x, x, data["settings"], rows).logprobs,
    }

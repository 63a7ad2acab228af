"""Checks the fast kernels against their plain references, on the device that will serve."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workers.errors import ServingError
from workers.kernels.low_rank import LowRank
from workers.kernels.matrix import Matrix
from workers.kernels.plain import Kernels
from workers.loading.transforms import pack_panels
from workers.messages import Chunk
from workers.runtime.batching import BatchShape
from workers.specs.layout import PANEL, Layout, round_up
from workers.specs.quantization import Scheme
from workers.specs.weights import stage_parameters

_TOKENS, _INPUTS, _FEATURES = 32, 70, 90
_TPU_UNIT = 128  # There, every side of a product is a multiple of this.
_TOLERANCE = 0.05  # Far above rounding in bf16, and far below any real fault.


class _Product(NamedTuple):
    """One way in which the model uses a matrix."""

    name: str
    scheme: Scheme | None = None
    tile: int | None = None  # The inputs that share a scale on a device; None is all.


def check_kernels(kernels: Kernels, page_size: int, adapted: bool = False) -> None:
    if type(kernels) is Kernels:
        return
    layout = kernels.layout
    reference = Kernels(replace(layout, style="plain") if layout.style == "native" else layout)
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    products = _products(layout)
    operands = [_operands(layout, product, rng) for product in products]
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

    def results_of(which: Kernels) -> list[tuple[str, Any]]:
        def exercise(data: Any, steps: Any, operands: Any) -> Any:
            pairs = zip(products, operands, strict=True)
            multiplied = [_multiply(which, product.name, *own) for product, own in pairs]
            named = _exercise(which, shape, page_size, data, steps)
            if adapted:
                named["adapter"] = _adapt(which, data["x"])
            return named, multiplied

        placed = [(_place(which.layout, weight), *rest) for weight, *rest in operands]
        named, multiplied = jax.device_get(jax.jit(exercise)(data, steps, placed))
        return [*named.items(), *zip(map(_title, products), multiplied, strict=True)]

    faults = [
        f"the {name} kernel of {kernels.name} disagrees with its reference by "
        f"{np.abs(found - wanted).max():.3g}"
        for (name, found), (_, wanted) in zip(*map(results_of, (kernels, reference)), strict=True)
        if not np.allclose(found, wanted, rtol=_TOLERANCE, atol=_TOLERANCE)
    ]
    if faults:
        raise ServingError(f"{'; '.join(faults)}. Start with --kernels jax.")


def _products(layout: Layout) -> list[_Product]:
    found = []
    for parameter in stage_parameters(layout.config, range(layout.config.num_layers)):
        if not parameter.is_matrix:
            continue
        scheme, tile = parameter.scheme, layout.tile(parameter)
        tiled = tile < layout.size(parameter.parts[0].axes[1])
        name = "experts" if parameter.per_expert else "matmul"
        found.append(_Product(name, scheme, tile if tiled else None))
        if scheme and parameter.name == "embedding":
            found.append(found[-1]._replace(name="lookup"))
    return list(dict.fromkeys(found))


def _title(product: _Product) -> str:
    return f"{product.scheme.qtype} {product.name}" if product.scheme else product.name


def _operands(
    layout: Layout, product: _Product, rng: np.random.Generator
) -> tuple[Matrix, Any, Any]:
    """A matrix in the plain order, inputs that give results of about one, and router logits."""
    unit = _TPU_UNIT if layout.style == "tpu" else 1
    tokens, features, tile = round_up(_TOKENS, unit), round_up(_FEATURES, unit), product.tile or 1
    inputs = round_up(max(_INPUTS, 2 * tile), math.lcm(unit, tile))
    x = rng.standard_normal((tokens, inputs), np.float32) / np.float32(math.sqrt(inputs))
    logits = None
    stack: tuple[int, ...] = ()
    if product.name == "experts" and (experts := layout.config.experts):
        logits = rng.standard_normal((tokens, experts.count), np.float32)
        stack = (1 + layout.experts,)  # The first stands for another layer's.
        if not experts.normalize:
            logits *= 4  # Otherwise the gates are too small for a fault to show.
    values: Any = rng.standard_normal((*stack, features, inputs), np.float32)
    if product.scheme is None:
        return Matrix(values.astype(layout.dtype)), x, logits
    tiles = inputs // tile if product.tile else 1
    scales: Any = rng.uniform(0.02, 0.05, (*stack, tiles, features)).astype(np.float32)
    codes = (values * 32).clip(-127, 127).astype(product.scheme.qtype)
    return Matrix(codes, scales, product.scheme), x, logits


def _place(layout: Layout, weight: Matrix) -> Matrix:
    if layout.style != "native":
        return weight
    *stack, outputs, inputs = weight.values.shape
    panels = np.stack(
        [pack_panels(one) for one in np.reshape(weight.values, (-1, outputs, inputs))]
    )
    scales: Any = weight.scales
    if scales is not None:
        scales = np.pad(scales, [(0, 0)] * (len(stack) + 1) + [(0, -outputs % PANEL)])
    values: Any = panels if stack else panels[0]
    return Matrix(values, scales, weight.scheme)


def _multiply(
    kernels: Kernels, name: str, weight: Matrix, x: jax.Array, logits: jax.Array
) -> jax.Array:
    features = round_up(_FEATURES, _TPU_UNIT if kernels.layout.style == "tpu" else 1)
    rows = jnp.array([len(x)])
    if name == "lookup":
        return kernels.take_rows(weight, jnp.arange(features)[::-1], x.shape[1])
    if name == "experts":
        routes = kernels.route(logits, jnp.int32(0), rows)
        y = kernels.grouped_matmul(
            kernels.dispatch(x, routes), weight, features, routes, jnp.int32(1)
        )
        return kernels.combine(y, routes, rows)
    y = kernels.matmul(x, weight, features, rows)
    if weight.scheme is None:
        return y
    # A lone row may take another path through a quantized matrix.
    return jnp.concatenate([y, kernels.matmul(x, weight, features, jnp.array([1]))[:1]])


def _adapt(kernels: Kernels, x: jax.Array) -> jax.Array:
    """Two slots and the base model, on a matrix of two parts."""
    rng, sizes, dtype = np.random.default_rng(0), (2 * PANEL, 3 * PANEL), kernels.layout.dtype
    down: Any = (rng.standard_normal((2, 2 * PANEL, _INPUTS)) / 8).astype(dtype)
    up: Any = (rng.standard_normal((2, sum(sizes), PANEL)) / 4).astype(dtype)
    if kernels.layout.style == "native":
        down, up = (np.stack([pack_panels(one) for one in stack]) for stack in (down, up))
    else:
        up = up.swapaxes(1, 2)
    down, up, ranks = jnp.array(down[None]), jnp.array(up[None]), jnp.full((1, 2, 2), PANEL)
    own = LowRank(down, up, ranks, jnp.int32(0), jnp.arange(len(x)) % 3 - 1, sizes)
    rows = jnp.array([len(x)])
    return kernels.expand(kernels.shrink(x, own, rows), jnp.ones((len(x), sum(sizes))), own, rows)


def _chunk(start: int, count: int, pages: list[int]) -> Chunk:
    return Chunk([0] * count, start, np.array(pages, np.int32).tobytes())


def _exercise(
    kernels: Kernels,
    shape: BatchShape,
    page_size: int,
    data: dict[str, jax.Array],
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
    residual = kernels.layout.config.multipliers.residual
    return {
        "attention": mixed,
        "norm": kernels.rms_norm(x, x[0], _INPUTS, rows),
        "swiglu": kernels.swiglu(x, rows),
        "add": kernels.add(x, x[::-1], rows, rounded=True, scale=residual),
        "rotary": kernels.rotate(data["qkv"][0], cos, sin, rows),
        "sampling": kernels.sample(x, x, data["settings"], rows).logprobs,
    }

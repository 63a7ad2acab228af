"""A weight matrix as the kernels take it, and products with a quantized one, by Qwix."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import qwix
from jax import lax

from workers.specs.quantization import Scheme

_BY_INPUTS = (((1,), (1,)), ((), ()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """One device's part, as `Layout.local_arrays` shapes it. Experts add a first axis to both."""

    values: jax.Array  # [outputs, inputs], or panels for the native kernels.
    scales: jax.Array | None = None  # [tiles, outputs]. The tiles divide the inputs evenly.
    scheme: Scheme | None = field(default=None, metadata={"static": True})
    # On TPU, `scales` is padded on both axes. This many of its rows are padding.
    spare_tiles: int = field(default=0, metadata={"static": True})
    # If set, the arrays are a stack of layers, and this is the one that is meant.
    depth: jax.Array | None = None

    @property
    def tiles(self) -> int:
        return 1 if self.scales is None else self.scales.shape[-2] - self.spare_tiles

    def at(self, index: jax.Array) -> "Matrix":
        """One of a stack."""
        one: Matrix = jax.tree.map(lambda array: array[index], replace(self, depth=None))
        return one


def quantize_inputs(x: jax.Array, weight: Matrix) -> qwix.QArray:
    """[T, inputs], with scales for each row and each of the weight's tiles."""
    assert weight.scheme is not None
    tile = x.shape[1] // weight.tiles
    qtype = jnp.dtype(weight.scheme.qtype)
    quantized = qwix.quantize(x, qtype, channelwise_axes=[0], tiled_axes={1: tile})
    # int8 has no NaN, and XLA's maximum may drop one before it reaches the scale.
    sound = jnp.isfinite(x).all(axis=1, keepdims=True)
    return replace(quantized, scale=jnp.where(sound, quantized.scale, jnp.nan))


def multiply(x: jax.Array, weight: Matrix, dtype: str) -> jax.Array:
    """[T, inputs] -> [T, outputs] in float32. Unquantized inputs are rounded to `dtype`."""
    weight = weight if weight.depth is None else weight.at(weight.depth)
    # Accelerators multiply float32 at a lower precision unless they are told not to.
    precision = lax.Precision.HIGHEST if dtype == "float32" else None
    if weight.scheme is None or weight.scales is None:
        return lax.dot_general(x.astype(dtype), weight.values, _BY_INPUTS, precision, jnp.float32)
    inputs = quantize_inputs(x, weight) if weight.scheme.activations else x.astype(dtype)
    quantized = qwix.QArray(weight.values, weight.scales[: weight.tiles, : len(weight.values)].T)
    product: jax.Array = qwix.dot_general(inputs, quantized, _BY_INPUTS, precision, jnp.float32)
    return product


def scale_rows(rows: jax.Array, weight: Matrix, ids: jax.Array) -> jax.Array:
    """The rows `ids` of the matrix, given their stored values as float32."""
    if weight.scales is None:
        return rows
    scales = weight.scales[: weight.tiles, ids].T
    return (rows.reshape(*scales.shape, -1) * scales[:, :, None]).reshape(rows.shape)

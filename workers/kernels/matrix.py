"""Weight matrices on a device. Each `QuantMethod` has a class here, which loads and multiplies."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from jax import Array, lax
from numpy.typing import NDArray

from workers.kernels.batch import Weights
from workers.specs.layout import SCALES, Placement
from workers.specs.quantization import Fp8Checkpoint, QuantizeOnLoad, QuantMethod, Scheme
from workers.specs.tensors import Sharding

_BY_INPUTS = (((1,), (1,)), ((), ()))


def precision_of(dtype: Any) -> lax.Precision | None:
    """Accelerators multiply float32 at a lower precision unless they are told not to."""
    return lax.Precision.HIGHEST if dtype == "float32" else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """One device's part of a matrix in the model's dtype. Experts add a first axis."""

    values: Array  # [outputs, inputs], or panels for the native kernels.
    outputs: int = field(default=0, kw_only=True, metadata={"static": True})
    exact: bool = field(default=False, kw_only=True, metadata={"static": True})  # As a parameter's.
    # If set, the arrays are a stack of layers, and this is the one that is meant.
    depth: Array | None = field(default=None, kw_only=True)

    @staticmethod
    def load(
        rows: NDArray[Any], method: QuantMethod, dtype: str, device: jax.Device
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Stored rows as a device holds them, and any [outputs, tiles] scales made for them."""
        return rows.astype(dtype, copy=False), None

    @classmethod
    def of(cls, placed: Placement, sharding: Sharding, weights: Weights) -> Self:
        own = placed.parameter
        return cls(weights[placed.key], outputs=own.outputs(sharding), exact=own.exact)

    @property
    def tiles(self) -> int:
        """The runs of inputs that have scales of their own."""
        return 1

    def at(self, index: Array) -> Self:
        """One of a stack."""
        return cast(Self, jax.tree.map(lambda array: array[index], replace(self, depth=None)))

    def multiply(self, x: Array, dtype: str) -> Array:
        """[T, inputs] -> [T, outputs] in float32. The inputs are rounded to `dtype`."""
        precision = precision_of(dtype)
        return lax.dot_general(x.astype(dtype), self.values, _BY_INPUTS, precision, jnp.float32)

    def dequantize(self, rows: Array, ids: Array) -> Array:
        """The rows `ids` of the matrix, given their stored values as float32."""
        return rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledMatrix(Matrix):
    """A matrix of 8-bit values with scales. Qwix quantizes and multiplies it."""

    scales: Array  # [tiles, outputs]. The tiles divide the inputs evenly.
    scheme: Scheme = field(metadata={"static": True})
    # On TPU, `scales` is padded on both axes. This many of its rows are padding.
    spare_tiles: int = field(default=0, metadata={"static": True})

    @staticmethod
    def load(
        rows: NDArray[Any], method: QuantMethod, dtype: str, device: jax.Device
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        if not method.quantizes_on_load:
            return rows, None
        values, scales = quantize_rows(jax.device_put(rows, device), method.scheme)
        return np.asarray(values), np.asarray(scales)

    @classmethod
    def of(cls, placed: Placement, sharding: Sharding, weights: Weights) -> Self:
        method, inputs = placed.parameter.method, placed.parameter.inputs
        assert placed.scales is not None and method.scheme is not None
        spare = placed.scales.shape[-2] - method.tiles(sharding, inputs)
        arrays = weights[placed.key], weights[placed.key + SCALES]
        return cls(*arrays, method.scheme, spare, outputs=placed.parameter.outputs(sharding))

    @property
    def tiles(self) -> int:
        return self.scales.shape[-2] - self.spare_tiles

    def multiply(self, x: Array, dtype: str) -> Array:
        inputs = self.quantize_inputs(x) if self.scheme.activations else x.astype(dtype)
        own = qwix.QArray(self.values, self.scales[: self.tiles, : len(self.values)].T)
        product: Array = qwix.dot_general(inputs, own, _BY_INPUTS, precision_of(dtype), jnp.float32)
        return product

    def dequantize(self, rows: Array, ids: Array) -> Array:
        scales = self.scales[: self.tiles, ids].T
        return (rows.reshape(*scales.shape, -1) * scales[:, :, None]).reshape(rows.shape)

    def quantize_inputs(self, x: Array) -> qwix.QArray:
        """[T, inputs], with scales for each row and each tile."""
        qtype, tile = jnp.dtype(self.scheme.qtype), x.shape[1] // self.tiles
        quantized = qwix.quantize(x, qtype, channelwise_axes=[0], tiled_axes={1: tile})
        # int8 has no NaN, and XLA's maximum may drop one before it reaches the scale.
        sound = jnp.isfinite(x).all(axis=1, keepdims=True)
        return replace(quantized, scale=jnp.where(sound, quantized.scale, jnp.nan))


MATRICES: dict[type[QuantMethod], type[Matrix]] = {
    QuantMethod: Matrix,
    QuantizeOnLoad: ScaledMatrix,
    Fp8Checkpoint: ScaledMatrix,
}


@partial(jax.jit, static_argnums=1)
def quantize_rows(rows: Array, scheme: Scheme) -> tuple[Array, Array]:
    """[outputs, inputs] -> the same in 8 bits, and [outputs, tiles] scales.

    A last tile that is short goes on its own, since padding would lower its RMS.
    """
    inputs = rows.shape[1]
    tile = scheme.tile or inputs
    parts = [
        qwix.quantize(
            part.astype(jnp.float32),
            jnp.dtype(scheme.qtype),
            channelwise_axes=[0],
            tiled_axes={1: min(tile, part.shape[1])},
            calibration_method=scheme.calibration,
        )
        for part in jnp.split(rows, [inputs - inputs % tile], axis=1)
        if part.size
    ]
    return jnp.hstack([part.qvalue for part in parts]), jnp.hstack([part.scale for part in parts])

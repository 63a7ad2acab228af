"""Quantizes rows of a matrix with Qwix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from numpy.typing import NDArray

from workers.specs.layout import round_up
from workers.specs.quantization import Scheme


def quantize_rows(
    rows: NDArray[Any], scheme: Scheme, device: jax.Device
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """[outputs, inputs] -> the same in 8 bits, and [outputs, tiles] scales."""
    values, scales = _quantize(jax.device_put(rows, device), scheme)
    return np.asarray(values), np.asarray(scales)


@partial(jax.jit, static_argnums=1)
def _quantize(rows: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    inputs = rows.shape[1]
    tile = min(scheme.tile or inputs, inputs)
    quantized = qwix.quantize(
        jnp.pad(rows.astype(jnp.float32), [(0, 0), (0, round_up(inputs, tile) - inputs)]),
        jnp.dtype(scheme.qtype),
        channelwise_axes=[0],
        tiled_axes={1: tile},
        calibration_method=scheme.calibration,
    )
    return quantized.qvalue[:, :inputs], quantized.scale

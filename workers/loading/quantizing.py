"""Quantizes rows of a matrix with Qwix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from numpy.typing import NDArray

from workers.specs.quantization import Scheme


def quantize_rows(
    rows: NDArray[Any], scheme: Scheme, device: jax.Device
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """[outputs, inputs] -> the same in 8 bits, and [outputs, tiles] scales."""
    values, scales = _quantize(jax.device_put(rows, device), scheme)
    return np.asarray(values), np.asarray(scales)


@partial(jax.jit, static_argnums=1)
def _quantize(rows: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """A last tile that is short goes on its own, since padding would lower its RMS."""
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

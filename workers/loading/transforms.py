"""Turns raw pieces of checkpoint tensors into pieces of one device's arrays."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of narrow floats)
import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.specs.backends import PANEL, PANEL_ITEMS, ceil_div, round_up
from workers.specs.parameters import Parameter
from workers.specs.sharding import Sharding
from workers.specs.tensors import Axis, Tensor


def padded_length(sharding: Sharding, axis: Axis, features: int) -> int:
    """The room that these features, which are whole heads if the axis has any, take on a device."""
    return features // axis.paged_head * sharding.head_dim(axis) if axis.paged_head else features


def pad_heads(sharding: Sharding, axis: Axis, piece: NDArray[Any], dimension: int) -> NDArray[Any]:
    """Pads the two halves of each head separately, so that rotary still pairs their features."""
    size, padded = axis.paged_head, sharding.head_dim(axis)
    if size == padded:
        return piece
    piece = np.moveaxis(piece, dimension, 0)
    halves, rest = 2 * len(piece) // size, piece.shape[1]
    wide = np.zeros((halves, padded // 2, rest), piece.dtype)
    wide[:, : size // 2] = piece.reshape(halves, size // 2, rest)
    return np.moveaxis(wide.reshape(halves * padded // 2, rest), 0, dimension)


def scales_by_row(tensor: Tensor, stored: NDArray[Any], features: Region) -> NDArray[Any]:
    """A checkpoint's scales, repeated for each of these rows of the matrix."""
    rows, each = np.arange(features.top, features.bottom), tensor.block[0]
    repeated: NDArray[Any] = stored[rows // each if each else rows * 0]
    return repeated


def device_tiles(sharding: Sharding, parameter: Parameter, features: Region) -> NDArray[Any]:
    """For each of a device's tiles of inputs, the whole matrix's tile that it lies in."""
    method, axis = parameter.method, parameter.inputs
    assert method.scheme is not None
    tile = method.scheme.tile
    held = pad_heads(sharding, axis, np.arange(features.left, features.right)[:, None], 0)[:, 0]
    # Padding multiplies by zero, so any scale will do for it.
    firsts = np.pad(held, (0, sharding.size(axis) - len(held)))[:: method.tile(sharding, axis)]
    tiles: NDArray[Any] = firsts // tile if tile else firsts * 0
    return tiles


def write_panels(panels: NDArray[Any], top: int, rows: NDArray[Any]) -> None:
    """Writes [outputs, inputs] into [panels, items, PANEL], from output `top` on.

    That is the order in which the native matmul reads. An item is one float32 or fp8 input, or two
    adjacent bf16 or int8 inputs.
    """
    per_item = panels.itemsize // rows.itemsize
    if odd := round_up(rows.shape[1], per_item) - rows.shape[1]:
        rows = np.pad(rows, [(0, 0), (0, odd)])
    items = np.ascontiguousarray(rows).view(panels.dtype)
    by_output = panels.swapaxes(1, 2)[:, :, : items.shape[1]]
    while len(items):
        panel, lane = divmod(top, PANEL)
        whole = 0 if lane else len(items) // PANEL
        count = whole * PANEL or min(PANEL - lane, len(items))
        if whole:
            by_output[panel : panel + whole] = items[:count].reshape(whole, PANEL, -1)
        else:
            by_output[panel, lane : lane + count] = items[:count]
        top, items = top + count, items[count:]


def pack_panels(matrix: NDArray[Any]) -> NDArray[Any]:
    outputs, inputs = matrix.shape
    dtype = np.dtype(PANEL_ITEMS[matrix.dtype.name])
    items = ceil_div(inputs * matrix.itemsize, dtype.itemsize)
    panels = np.zeros((ceil_div(outputs, PANEL), items, PANEL), dtype)
    write_panels(panels, 0, matrix)
    return panels

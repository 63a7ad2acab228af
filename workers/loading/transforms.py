"""Turns raw pieces of checkpoint tensors into one device's array."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.specs.layout import PANEL, Layout, round_up
from workers.specs.weights import Axis, Parameter, Tensor

_OF_HEADS = (Axis.QUERY, Axis.KV, Axis.HEAD)


def device_region(layout: Layout, tensor: Tensor, device: int) -> Region:
    rows, *columns = (layout.share(axis, device)[:2] for axis in tensor.axes)
    return Region(*rows, *(columns[0] if columns else (0, 1)))


def assemble(layout: Layout, parameter: Parameter, pieces: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Casts, pads and fuses one device's piece of each part. The pieces are matrices."""
    axes = parameter.parts[0].axes
    outputs = [layout.size(part.axes[0]) for part in parameter.parts]
    inputs = layout.size(axes[1]) if len(axes) == 2 else 1
    fused = np.zeros(
        (sum(outputs), inputs), "float32" if parameter.keeps_precision else layout.dtype
    )
    top = 0
    for part, piece, size in zip(parameter.parts, pieces, outputs, strict=True):
        for dimension, axis in enumerate(part.axes):
            if axis in _OF_HEADS:
                piece = _pad_heads(piece, dimension, layout.config.head_dim, layout.head_dim)
        fused[top : top + piece.shape[0], : piece.shape[1]] = piece
        top += size
    if parameter.keeps_precision:
        return fused[:, 0]
    return pack_panels(fused) if layout.style == "native" else fused


def _pad_heads(piece: NDArray[Any], dimension: int, size: int, padded: int) -> NDArray[Any]:
    """Pads the two halves of each head separately, so that rotary still pairs their features."""
    if size == padded:
        return piece
    piece = np.moveaxis(piece, dimension, 0)
    halves, rest = 2 * len(piece) // size, piece.shape[1]
    wide = np.zeros((halves, padded // 2, rest), piece.dtype)
    wide[:, : size // 2] = piece.reshape(halves, size // 2, rest)
    return np.moveaxis(wide.reshape(halves * padded // 2, rest), 0, dimension)


def pack_panels(matrix: NDArray[Any]) -> NDArray[np.uint32]:
    """[outputs, inputs] -> [panels, words, PANEL], the order in which the native matmul reads.

    A word is one float32 input or two adjacent bf16 inputs of one output feature.
    """
    outputs, inputs = matrix.shape
    padding = round_up(outputs, PANEL) - outputs, round_up(inputs, 4 // matrix.itemsize) - inputs
    if any(padding):
        matrix = np.pad(matrix, [(0, amount) for amount in padding])
    words = np.ascontiguousarray(matrix).view(np.uint32)
    return np.ascontiguousarray(words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2))

"""Shard buffers: one device's array while it is being filled, piece by piece and in any order."""

from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from workers.loading import global_arrays
from workers.specs.backends import PANEL, PANEL_ITEMS, KernelBackend, LocalArray, ceil_div, round_up

_ALIGNMENT = 64  # At which a CPU device takes memory without copying it.


class ShardBuffer(Protocol):
    """An array that starts as zeros. `write` keeps no hold on a piece, which may be reused."""

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        """The piece spans the last axes. A matrix counts as [outputs, inputs], however packed."""

    def finish(self) -> Array: ...


def open_shard_buffer(array: LocalArray, device: jax.Device, backend: KernelBackend) -> ShardBuffer:
    in_place = device.platform == "cpu" and backend.widens_arrays
    return _InHostMemory(array, device) if in_place else _OnDevice(array, device)


class _InHostMemory:
    def __init__(self, array: LocalArray, device: jax.Device) -> None:
        memory = np.zeros(array.nbytes + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes]
        self._values = memory.view(array.dtype).reshape(array.shape)
        self._device = device

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        within, corner = self._values[start[: -piece.ndim]], start[-piece.ndim :]
        if within.ndim > piece.ndim:
            write_panels(within, corner[0], piece)
        else:
            spans = (slice(n, n + size) for n, size in zip(corner, piece.shape, strict=True))
            within[*spans] = piece

    def finish(self) -> Array:
        placed: Array = jax.device_put(self._values, self._device, may_alias=True)
        return placed


class _OnDevice:
    def __init__(self, array: LocalArray, device: jax.Device) -> None:
        self._values = global_arrays.zeros_on(device, array)

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        # Transfers left to queue up would each keep their host copy alive.
        self._values = _update(self._values, start, piece).block_until_ready()

    def finish(self) -> Array:
        return self._values


@partial(jax.jit, donate_argnums=0)
def _update(array: Array, start: tuple[int, ...], piece: Array) -> Array:
    leading = range(array.ndim - piece.ndim)
    return jax.lax.dynamic_update_slice(array, jax.lax.expand_dims(piece, leading), start)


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
    """A matrix, or a stack of them, in panels."""
    if matrix.ndim > 2:
        return np.stack([pack_panels(one) for one in matrix])
    outputs, inputs = matrix.shape
    dtype = np.dtype(PANEL_ITEMS[matrix.dtype.name])
    items = ceil_div(inputs * matrix.itemsize, dtype.itemsize)
    panels = np.zeros((ceil_div(outputs, PANEL), items, PANEL), dtype)
    write_panels(panels, 0, matrix)
    return panels

"""Shard buffers: one device's array while it is being filled, piece by piece and in any order."""

from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from workers.loading import global_arrays
from workers.loading.transforms import write_panels
from workers.specs.backends import KernelBackend, LocalArray

_ALIGNMENT = 64  # At which a CPU device takes memory without copying it.


class ShardBuffer(Protocol):
    """An array that starts as zeros. `write` keeps no hold on a piece, which may be reused."""

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        """The piece spans the last axes. A matrix counts as [outputs, inputs], however packed."""

    def finish(self) -> jax.Array: ...


def open_shard_buffer(array: LocalArray, device: jax.Device, backend: KernelBackend) -> ShardBuffer:
    in_place = device.platform == "cpu" and backend.widens_arrays
    return _InHostMemory(array, device) if in_place else _OnDevice(array, device)


class _InHostMemory:
    def __init__(self, array: LocalArray, device: jax.Device) -> None:
        memory = np.zeros(array.nbytes + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][: array.nbytes]
        self._values, self._device = memory.view(array.dtype).reshape(array.shape), device

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        within, corner = self._values[start[: -piece.ndim]], start[-piece.ndim :]
        if within.ndim > piece.ndim:
            write_panels(within, corner[0], piece)
        else:
            within[*(slice(n, n + size) for n, size in zip(corner, piece.shape, strict=True))] = (
                piece
            )

    def finish(self) -> jax.Array:
        placed: jax.Array = jax.device_put(self._values, self._device, may_alias=True)
        return placed


class _OnDevice:
    def __init__(self, array: LocalArray, device: jax.Device) -> None:
        self._values = global_arrays.zeros_on(device, array)

    def write(self, start: tuple[int, ...], piece: NDArray[Any]) -> None:
        # Transfers left to queue up would each keep their host copy alive.
        self._values = _update(self._values, start, piece).block_until_ready()

    def finish(self) -> jax.Array:
        return self._values


@partial(jax.jit, donate_argnums=0)
def _update(array: jax.Array, start: tuple[int, ...], piece: jax.Array) -> jax.Array:
    leading = range(array.ndim - piece.ndim)
    return jax.lax.dynamic_update_slice(array, jax.lax.expand_dims(piece, leading), start)

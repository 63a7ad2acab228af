"""Puts arrays on a stage's devices from local shards only, so that no collective is needed."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from workers.specs.backends import LocalArray

TENSOR_AXIS = "tensor"


def stage_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Each host's devices are neighbours on the axis, so its share of a tensor is in one piece."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered), (TENSOR_AXIS,))


def local_devices(mesh: Mesh) -> dict[int, jax.Device]:
    """This host's devices, by their place on the axis."""
    ranked = enumerate(mesh.devices.flat)
    return {rank: device for rank, device in ranked if device.process_index == jax.process_index()}


def describe(array: LocalArray, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The global array that has `array` on each device."""
    shape, spec = list(array.shape), PartitionSpec()
    if array.sharded_axis is not None:
        shape[array.sharded_axis] *= mesh.size
        spec = PartitionSpec(*[None] * array.sharded_axis, TENSOR_AXIS)
    return jax.ShapeDtypeStruct(tuple(shape), array.dtype, sharding=NamedSharding(mesh, spec))


def join(array: LocalArray, mesh: Mesh, shards: Sequence[jax.Array]) -> jax.Array:
    whole = describe(array, mesh)
    joined: jax.Array = jax.make_array_from_single_device_arrays(
        whole.shape, whole.sharding, list(shards)
    )
    return joined


def zeros_on(device: jax.Device, array: LocalArray) -> jax.Array:
    with jax.default_device(device):
        committed: jax.Array = jax.device_put(jnp.zeros(array.shape, array.dtype), device)
    return committed


def zeros(array: LocalArray, mesh: Mesh) -> jax.Array:
    return join(array, mesh, [zeros_on(device, array) for device in local_devices(mesh).values()])


def everywhere(values: NDArray[Any], mesh: Mesh) -> jax.Array:
    """Every host must give the same values."""
    shards = [jax.device_put(values, device) for device in local_devices(mesh).values()]
    return join(LocalArray(values.shape, shards[0].dtype.name, None), mesh, shards)

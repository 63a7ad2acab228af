"""Puts arrays on a stage's devices from local shards only, so that no collective is needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from workers.specs.backends import LocalArray

TENSOR_AXIS = "tensor"


def stage_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """A mesh of one axis. A host's devices are neighbours, so its share is in one piece."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered), (TENSOR_AXIS,))


def local_devices(mesh: Mesh) -> dict[int, jax.Device]:
    """This host's devices, by their place on the axis."""
    ranked = enumerate(mesh.devices.flat)
    return {rank: device for rank, device in ranked if device.process_index == jax.process_index()}


def describe(array: LocalArray, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The global array that has `array` on each device."""
    if array.sharded_axis is None:
        return replicated(mesh, array.shape, array.dtype)
    shape, spec = list(array.shape), PartitionSpec(*[None] * array.sharded_axis, TENSOR_AXIS)
    shape[array.sharded_axis] *= mesh.size
    return jax.ShapeDtypeStruct(tuple(shape), array.dtype, sharding=NamedSharding(mesh, spec))


def describe_all(arrays: Mapping[str, LocalArray], mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    return {key: describe(array, mesh) for key, array in arrays.items()}


def replicated(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))


def join(array: LocalArray, mesh: Mesh, shards: Sequence[Array]) -> Array:
    """The global array, given the shards of this host's devices."""
    whole = describe(array, mesh)
    return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, list(shards))


def zeros_on(device: jax.Device, array: LocalArray) -> Array:
    with jax.default_device(device):
        committed: Array = jax.device_put(jnp.zeros(array.shape, array.dtype), device)
    return committed


def zeros(arrays: Mapping[str, LocalArray], mesh: Mesh) -> dict[str, Array]:
    devices = local_devices(mesh).values()
    return {
        k: join(a, mesh, [zeros_on(device, a) for device in devices]) for k, a in arrays.items()
    }


def everywhere(values: NDArray[Any], mesh: Mesh) -> Array:
    """A copy on each device. Every host must give the same values."""
    shards = [jax.device_put(values, device) for device in local_devices(mesh).values()]
    return join(LocalArray(values.shape, shards[0].dtype.name, None), mesh, shards)

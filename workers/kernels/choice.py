"""Picks the kernels that go with a kernel back end."""

from workers.errors import LayoutError
from workers.kernels.cpu import CpuKernels, available_instruction_sets
from workers.kernels.plain import Kernels
from workers.messages.startup import KernelChoice
from workers.specs.backends import PLAIN, TPU
from workers.specs.tensors import Sharding


def choose_kernels(sharding: Sharding, choice: KernelChoice = "auto") -> Kernels:
    if choice == "jax" or sharding.backend == PLAIN:
        return Kernels(sharding)
    if sharding.backend == TPU:
        from workers.kernels.tpu import TpuKernels  # Pallas is slow to import.

        return TpuKernels(sharding)
    available = available_instruction_sets()
    if choice == "auto" and available:
        return CpuKernels(sharding, available[0])
    if choice not in available:
        raise LayoutError(
            f"--kernels {choice} cannot run on this host, which has "
            f"{', '.join((*available, 'jax'))}"
        )
    return CpuKernels(sharding, choice)

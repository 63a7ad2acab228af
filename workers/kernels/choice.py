"""Picks the kernels that go with a layout."""

from workers.errors import LayoutError
from workers.kernels.cpu import CpuKernels, available_instruction_sets
from workers.kernels.plain import Kernels
from workers.messages import KernelChoice
from workers.specs.layout import Layout


def choose_kernels(layout: Layout, choice: KernelChoice = "auto") -> Kernels:
    if choice == "jax" or layout.style == "plain":
        return Kernels(layout)
    if layout.style == "tpu":
        from workers.kernels.tpu import TpuKernels  # Pallas is slow to import.

        return TpuKernels(layout)
    available = available_instruction_sets()
    if choice == "auto" and available:
        return CpuKernels(layout, available[0])
    if choice not in available:
        raise LayoutError(
            f"--kernels {choice} cannot run on this host, which has "
            f"{', '.join((*available, 'jax'))}"
        )
    return CpuKernels(layout, choice)

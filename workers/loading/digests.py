"""Checksums that do not depend on how a tensor is cut.

An element's raw bits are multiplied by a key of its row and a key of its column, and the products
are added modulo 2**64. So the checksums of the pieces add up to that of the whole. The keys are
odd, so a change to any one element always shows. It catches accidents, not tampering.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.specs.parameters import Parameter

MODULUS = 1 << 64


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: nearby inputs give unrelated outputs."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def name_key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def index_keys(name: str, region: Region) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The keys of the region's rows, and of its columns."""

    def keys(axis: str, start: int, stop: int) -> NDArray[np.uint64]:
        base = np.uint64(name_key(f"{name}/{axis}"))
        return scramble(np.arange(start, stop, dtype=np.uint64) + base) | np.uint64(1)

    return keys("rows", region.top, region.bottom), keys("columns", region.left, region.right)


def checksum(name: str, region: Region, values: NDArray[Any]) -> int:
    row_keys, column_keys = index_keys(name, region)
    bits = values.view(f"u{values.itemsize}")
    # einsum widens the elements in a small buffer, where matmul would copy the tensor.
    return int(np.einsum("rc,c->r", bits, column_keys) @ row_keys)


def order_digest(parameters: Iterable[Parameter]) -> str:
    names = (part.name for parameter in parameters for part in parameter.parts)
    return hashlib.sha256("\n".join(names).encode()).hexdigest()

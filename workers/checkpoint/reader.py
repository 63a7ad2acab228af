"""Reads rectangular regions of stored tensors, and only their bytes."""

import os
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.headers import STORED_DTYPES, StoredTensor, read_header
from workers.checkpoint.sources import Folder, OnProgress, Source
from workers.errors import CheckpointError


class Region(NamedTuple):
    """A rectangle of a matrix. A vector counts as a matrix of one column."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class Read(NamedTuple):
    name: str
    tensor: StoredTensor
    region: Region


class Reader(Protocol):
    bytes_read: int

    def stream(self, reads: Sequence[Read]) -> Generator[NDArray[Any], None, None]:
        """Each region's elements in turn, as a matrix in the dtype in which they are stored."""


def local_paths(
    source: Source, tensors: Iterable[StoredTensor], on_progress: OnProgress
) -> dict[str, Path]:
    """Where this host has the files of `tensors`, which must have the controller's headers."""
    paths = {}
    for file, header in sorted({(tensor.file, tensor.header) for tensor in tensors}):
        path = paths[file] = source.fetch(file, on_progress)
        here = read_header(Folder(path.parent), path.name)
        if {tensor.header for tensor in here.values()} != {header}:
            raise CheckpointError(f"this host's {path} differs from the controller's copy")
    return paths


@dataclass
class FileReader:
    """Reads from this host's copies of the files."""

    source: Source
    on_progress: OnProgress
    bytes_read: int = 0

    def stream(self, reads: Sequence[Read]) -> Generator[NDArray[Any], None, None]:
        paths = local_paths(self.source, (read.tensor for read in reads), self.on_progress)
        for read in reads:
            yield self._read(paths[read.tensor.file], *read)

    def _read(self, path: Path, name: str, tensor: StoredTensor, region: Region) -> NDArray[Any]:
        dtype = STORED_DTYPES[tensor.dtype]
        row_bytes = tensor.row_bytes
        first = tensor.offset + region.top * row_bytes + region.left * dtype.itemsize
        rows, columns = region.shape
        raw = np.empty((rows, columns * dtype.itemsize), np.uint8)
        # Whole rows are one run of bytes; a column shard is one run per row.
        runs = raw.reshape(1, -1) if raw.shape[1] == row_bytes else raw
        try:
            with path.open("rb", buffering=0) as file:
                for number, run in enumerate(runs):
                    _fill(file.fileno(), run.data, first + number * row_bytes)
        except (OSError, EOFError) as error:
            raise CheckpointError(f"cannot read {name} from {path}: {error}") from error
        self.bytes_read += raw.nbytes
        return raw.view(dtype)


def _fill(descriptor: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            raise EOFError("the file was cut short while it was being loaded")
        buffer = buffer[count:]
        offset += count

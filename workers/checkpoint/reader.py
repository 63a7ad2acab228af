"""Reads rectangles out of stored tensors, and no byte more."""

import os
from collections.abc import Generator, Sequence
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


class FileReader:
    """Reads from this host's copies of the files."""

    def __init__(self, source: Source, on_progress: OnProgress) -> None:
        self._source, self._on_progress = source, on_progress
        self.bytes_read = 0

    def stream(self, reads: Sequence[Read]) -> Generator[NDArray[Any], None, None]:
        headers = {read.tensor.file: read.tensor.header for read in reads}
        paths = {file: self.fetch(file, header) for file, header in sorted(headers.items())}
        for read in reads:
            yield self._read(paths[read.tensor.file], *read)

    def fetch(self, file: str, header: str) -> Path:
        path = self._source.fetch(file, self._on_progress)
        here = read_header(Folder(path.parent), path.name)
        if {tensor.header for tensor in here.values()} != {header}:
            raise CheckpointError(f"this host's {path} differs from the controller's copy")
        return path

    def _read(self, path: Path, name: str, tensor: StoredTensor, region: Region) -> NDArray[Any]:
        dtype, row_bytes = STORED_DTYPES[tensor.dtype], tensor.row_bytes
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
        buffer, offset = buffer[count:], offset + count

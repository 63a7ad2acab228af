"""Reads rectangles out of stored tensors, and no byte more."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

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


class FileReader:
    """Reads `tensors` from this host's copies of their files."""

    def __init__(
        self, source: Source, tensors: Mapping[str, StoredTensor], on_progress: OnProgress
    ) -> None:
        self._tensors = tensors
        self._paths: dict[str, Path] = {}
        self.bytes_read = 0
        for file in sorted({tensor.file for tensor in tensors.values()}):
            path = self._paths[file] = source.fetch(file, on_progress)
            here = read_header(Folder(path.parent), path.name)
            for name, planned in tensors.items():
                if planned.file == file and not _same_place(here.get(name), planned):
                    raise CheckpointError(
                        f"this host's {path} differs from the controller's copy, at {name}"
                    )

    def read(self, name: str, region: Region) -> NDArray[Any]:
        tensor = self._tensors[name]
        dtype = STORED_DTYPES[tensor.dtype]
        row_bytes = dtype.itemsize * (tensor.shape[1] if len(tensor.shape) == 2 else 1)
        first = tensor.offset + region.top * row_bytes + region.left * dtype.itemsize
        rows, columns = region.shape
        raw = np.empty((rows, columns * dtype.itemsize), np.uint8)
        # Whole rows are one run of bytes; a column shard is one run per row.
        runs = raw.reshape(1, -1) if raw.shape[1] == row_bytes else raw
        path = self._paths[tensor.file]
        try:
            with path.open("rb", buffering=0) as file:
                for number, run in enumerate(runs):
                    _fill(file.fileno(), run.data, first + number * row_bytes)
        except (OSError, EOFError) as error:
            raise CheckpointError(f"cannot read {name} from {path}: {error}") from error
        self.bytes_read += raw.nbytes
        return raw.view(dtype)


def _same_place(found: StoredTensor | None, planned: StoredTensor) -> bool:
    return found is not None and (
        (found.dtype, found.shape, found.offset) == (planned.dtype, planned.shape, planned.offset)
    )


def _fill(descriptor: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            raise EOFError("the file was cut short while it was being loaded")
        buffer, offset = buffer[count:], offset + count

"""The header of a safetensors file: which tensors it holds, and where."""

import hashlib
import math
from dataclasses import dataclass

import ml_dtypes
import msgspec
import numpy as np

from workers.checkpoint.sources import Source
from workers.errors import CheckpointError

STORED_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}

_LFS_POINTER = b"version https://git-lfs"
_FIRST_READ = 1 << 16  # Enough for most headers, so that a remote file costs one request.
_MAX_HEADER = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file. Its `repr` is hashed into the names of cached tables."""

    file: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int  # From the start of the file.
    header: str  # A digest of where all of the file's tensors lie.
    # If the file holds it transposed: the length of a row there, and its first column.
    turned: tuple[int, int] | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * STORED_DTYPES[self.dtype].itemsize


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def refuse_lfs_pointer(start: bytes, where: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{where} is a Git LFS pointer, not the file itself. Run `git lfs install` and "
            "`git lfs pull` in that folder."
        )


def read_header(source: Source, file: str) -> dict[str, StoredTensor]:
    where = f"{source.name}/{file}"
    start, size = source.read_start(file, _FIRST_READ)
    refuse_lfs_pointer(start, where)
    if size < 9:
        raise _cut_off(where, "at least 9", size)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if data_start > _MAX_HEADER or start[8:9] != b"{":
        raise CheckpointError(f"{where} is not a safetensors file: it starts with {start[:16]!r}")
    if data_start > size:
        raise _cut_off(where, f"at least {data_start}", size)
    if data_start > len(start):
        start, _ = source.read_start(file, data_start)

    try:
        header = msgspec.json.decode(start[8:data_start], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{where} has a damaged header: {error}") from error

    expected = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < expected:
        raise _cut_off(where, str(expected), size)
    digest = hashlib.sha256(repr((data_start, sorted(entries.items()))).encode()).hexdigest()[:16]
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        dtype = STORED_DTYPES.get(entry.dtype)
        if begin < 0 or (dtype and end - begin != math.prod(entry.shape) * dtype.itemsize):
            raise CheckpointError(
                f"{where} has a damaged header: {name} is {entry.dtype} {list(entry.shape)} but "
                f"spans bytes {begin} to {end}"
            )
        tensors[name] = StoredTensor(file, entry.dtype, entry.shape, data_start + begin, digest)
    return tensors


def _cut_off(where: str, expected: str, size: int) -> CheckpointError:
    return CheckpointError(
        f"{where} is cut off: expected {expected} bytes, found {size}. Download it again."
    )

"""A remote checkpoint's files, pinned to the versions that were planned for, and their reader."""

import atexit
import shutil
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.hub import HubRevision
from workers.checkpoint.reader import STORED_DTYPES, Read
from workers.checkpoint.remote.objects import Objects, Version
from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.errors import CheckpointError

# A span may hold one unwanted byte for so many wanted ones, which bounds the waste of a whole load.
_WANTED_PER_GAP = 20


class Extent(NamedTuple):
    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Span(NamedTuple):
    """What one request fetches."""

    extent: Extent
    reads: list[int]  # The numbers of those that lie in it, ascending.


@dataclass(frozen=True)
class Window:
    """How far a host fetches ahead. With a size of 0, each read is a request that it waits for."""

    size: int = 192 << 20
    requests: int = 32
    span_size: int = 8 << 20  # No more is joined, but a larger read is not split.


def plan_spans(extents: Sequence[Extent], window: Window) -> list[Span]:
    """The spans that cover the non-empty extents, in the order in which they are first needed."""
    spans = [
        span
        # A span is held from its first read to its last, so only reads that are near each other in
        # the order may share one. The rest of the window is for fetching what follows them.
        for group in _groups(extents, window.size // 4)
        for span in _join(extents, group, window.span_size)
    ]
    return sorted(spans, key=lambda span: span.reads[0])


def _groups(extents: Sequence[Extent], limit: int) -> Iterator[list[int]]:
    group: list[int] = []
    size = 0
    for number, extent in enumerate(extents):
        if not extent.size:
            continue
        if group and size + extent.size > limit:
            yield group
            group = []
            size = 0
        group.append(number)
        size += extent.size
    if group:
        yield group


def _join(extents: Sequence[Extent], group: list[int], limit: int) -> Iterator[Span]:
    first, *others = sorted(group, key=extents.__getitem__)
    whole = extents[first]
    reads = [first]
    gaps = 0
    for number in others:
        extent = extents[number]
        joined = Extent(whole.file, whole.start, max(whole.stop, extent.stop))
        gaps += max(0, extent.start - whole.stop)
        is_dense = gaps * _WANTED_PER_GAP <= joined.size - gaps
        if extent.file == whole.file and is_dense and joined.size <= max(limit, whole.size):
            whole = joined
            reads.append(number)
        else:
            yield Span(whole, sorted(reads))
            whole = extent
            reads = [number]
            gaps = 0
    yield Span(whole, sorted(reads))


_LARGEST_COPY = 512 << 20  # Far more than any tokenizer or index.


@dataclass(frozen=True)
class RemoteSource:
    objects: Objects
    versions: Mapping[str, Version]
    # The hub has a listing, and a cache by commit, for the files that hold no weights.
    revision: HubRevision | None = None
    window: Window = field(default_factory=Window)
    # No copy outlives the source that made it, so none can be stale.
    copies: str = field(default_factory=lambda: uuid4().hex)
    streams = True

    @property
    def name(self) -> str:
        return self.objects.location.name

    def files(self) -> frozenset[str]:
        return self.revision.files() if self.revision else frozenset(self.versions)

    def identity(self, file: str) -> str:
        """A key for the file's contents: sources of one name share it only if the bytes agree."""
        version = self.versions[file]
        if self.revision:
            return self.revision.commit
        return repr(version) if version != Version(version.size) else self.copies

    def read_start(self, file: str, length: int) -> tuple[bytes, int]:
        if (version := self.versions.get(file)) is None:  # The hub listed it, and then lacked it.
            raise CheckpointError(f"{self.name} has no {file}")
        data = bytearray(min(length, version.size))
        self.objects.read_into(file, version, 0, memoryview(data))
        return bytes(data), version.size

    def fetch(self, file: str, on_progress: OnProgress = ignore_progress) -> Path:
        if self.revision:
            return self.revision.fetch(file, on_progress)
        size = self.versions[file].size
        if size > _LARGEST_COPY:
            raise CheckpointError(f"{self.name}/{file} has {size} bytes, too many for such a file")
        try:
            path = _scratch() / self.copies / file
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(uuid4().hex)
                partial.write_bytes(self.read_start(file, size)[0])
                partial.replace(path)
        except OSError as error:
            raise CheckpointError(
                f"cannot keep a copy of {self.name}/{file}: {error}. Check TMPDIR."
            ) from error
        return path


class RangeReader:
    """Reads from a remote source, fetching ahead within its window of bytes.

    It fetches whole rows, also for a column shard: a request for each row would cost far more.
    """

    def __init__(self, source: RemoteSource) -> None:
        self._source = source
        self.bytes_read = 0

    def stream(self, reads: Sequence[Read]) -> Generator[NDArray[Any], None, None]:
        window = self._source.window
        objects = copy(self._source.objects)  # Abandoning it must not affect the next load.
        pool = ThreadPoolExecutor(window.requests, "fetch")
        waiting = deque(plan_spans([_rows(read) for read in reads], window))
        begun: dict[int, tuple[Span, NDArray[np.uint8], Future[None]]] = {}  # By a read's number.
        held = 0  # The bytes of the spans in `begun`.

        def begin(span: Span) -> None:
            file, start, _ = span.extent
            data = np.empty(span.extent.size, np.uint8)  # The pool's threads allocate nothing.
            version = self._source.versions[file]
            request = pool.submit(objects.read_into, file, version, start, data.data)
            begun.update(dict.fromkeys(span.reads, (span, data, request)))

        try:
            for number, read in enumerate(reads):
                if not read.region.size:
                    yield np.empty(read.region.shape, STORED_DTYPES[read.tensor.dtype])
                    continue
                while waiting and (
                    number not in begun or held + waiting[0].extent.size <= window.size
                ):
                    held += waiting[0].extent.size
                    begin(waiting.popleft())
                span, data, request = begun.pop(number)
                request.result()  # It has deadlines of its own.
                if number == span.reads[0]:
                    self.bytes_read += data.size
                if number == span.reads[-1]:
                    held -= data.size
                yield _cut_out(read, span, data)
                del data
        finally:
            objects.abandon()
            pool.shutdown(cancel_futures=True)
            begun.clear()


def _rows(read: Read) -> Extent:
    tensor, region = read.tensor, read.region
    start = tensor.offset + region.top * tensor.row_bytes
    count = region.shape[0] if region.size else 0
    return Extent(tensor.file, start, start + count * tensor.row_bytes)


def _cut_out(read: Read, span: Span, data: NDArray[np.uint8]) -> NDArray[Any]:
    """The region of `read`, from the bytes of its span."""
    dtype = STORED_DTYPES[read.tensor.dtype]
    extent = _rows(read)
    rows = data[extent.start - span.extent.start :][: extent.size].reshape(read.region.shape[0], -1)
    raw = rows[:, read.region.left * dtype.itemsize : read.region.right * dtype.itemsize]
    # A view would keep all of the span alive, outside the window's count.
    is_alone = len(span.reads) == 1 and raw.size == data.size
    return (raw if is_alone else raw.copy()).view(dtype)


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="sliceway-model-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)

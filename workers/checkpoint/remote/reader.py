"""Reads from a remote source, fetching ahead within a window of bytes."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.headers import STORED_DTYPES
from workers.checkpoint.reader import Read
from workers.checkpoint.remote.source import RemoteSource
from workers.checkpoint.remote.spans import Extent, Span, plan_spans

_Bytes = NDArray[np.uint8]


class RangeReader:
    """Fetches whole rows, also for a column shard: a request for each row would cost far more."""

    def __init__(self, source: RemoteSource) -> None:
        self._source = source
        self.bytes_read = 0

    def stream(self, reads: Sequence[Read]) -> Generator[NDArray[Any], None, None]:
        extents = [_rows(read) for read in reads]
        fetcher = _Fetcher(self._source, plan_spans(extents, self._source.window))
        try:
            for number, (read, extent) in enumerate(zip(reads, extents, strict=True)):
                dtype, region = STORED_DTYPES[read.tensor.dtype], read.region
                if not region.size:
                    yield np.empty(region.shape, dtype)
                    continue
                span, data = fetcher.take(number)
                if number == span.reads[0]:
                    self.bytes_read += span.extent.size
                rows = data[extent.start - span.extent.start :][: extent.size]
                rows = rows.reshape(region.shape[0], -1)
                raw = rows[:, region.left * dtype.itemsize : region.right * dtype.itemsize]
                # A view would keep all of the span alive, outside the window's count.
                is_alone = len(span.reads) == 1 and raw.size == data.size
                yield (raw if is_alone else raw.copy()).view(dtype)
                del data, rows, raw
        finally:
            fetcher.close()


def _rows(read: Read) -> Extent:
    tensor, region = read.tensor, read.region
    start = tensor.offset + region.top * tensor.row_bytes
    count = region.shape[0] if region.size else 0
    return Extent(tensor.file, start, start + count * tensor.row_bytes)


class _Fetcher:
    """Only the requests run on other threads. They fill buffers, and allocate none themselves."""

    def __init__(self, source: RemoteSource, spans: Sequence[Span]) -> None:
        self._objects = copy(source.objects)  # Abandoning it must not affect the next load.
        self._versions, self._window = source.versions, source.window
        self._pool = ThreadPoolExecutor(self._window.requests, "fetch")
        self._waiting = deque(spans)
        self._begun: dict[int, tuple[Span, _Bytes, Future[None]]] = {}  # By the number of a read.
        self._held = 0

    def take(self, number: int) -> tuple[Span, _Bytes]:
        """The span of that read, and its bytes. Reads must be taken in order, each once."""
        while self._waiting and (
            number not in self._begun
            or self._held + self._waiting[0].extent.size <= self._window.size
        ):
            self._begin(self._waiting.popleft())
        span, data, request = self._begun.pop(number)
        request.result()  # It has deadlines of its own.
        if number == span.reads[-1]:
            self._held -= span.extent.size
        return span, data

    def close(self) -> None:
        self._objects.abandon()
        self._pool.shutdown(cancel_futures=True)
        self._begun.clear()

    def _begin(self, span: Span) -> None:
        file, start, _ = span.extent
        data = np.empty(span.extent.size, np.uint8)
        request = self._pool.submit(
            self._objects.read_into, file, self._versions[file], start, data.data
        )
        self._begun |= dict.fromkeys(span.reads, (span, data, request))
        self._held += span.extent.size

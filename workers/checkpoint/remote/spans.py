"""Turns a load's reads into few requests. It handles only byte offsets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

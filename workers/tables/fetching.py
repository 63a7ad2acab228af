"""Finds a table's rows on this host's disk, and for a remote checkpoint puts them there first."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from workers.checkpoint.headers import StoredTensor
from workers.checkpoint.reader import Read, Region, local_paths
from workers.checkpoint.remote.source import RangeReader, RemoteSource
from workers.checkpoint.sources import OnProgress, Source
from workers.errors import CheckpointError
from workers.tables.row_store import Segment

_STRIP_BYTES = 8 << 20
_SPARE_BYTES = 256 << 20  # Ray and the logs need some of the disk too.
_POLL_S = 0.2

Shards = Mapping[str, StoredTensor]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sliceway", "tables")


def strips(name: str, shard: StoredTensor, top: int, bottom: int) -> list[Read]:
    rows = max(1, _STRIP_BYTES // shard.row_bytes)
    return [
        Read(name, shard, Region(start, min(start + rows, bottom), 0, shard.shape[1]))
        for start in range(top, bottom, rows)
    ]


def local_segments(
    source: Source, shards: Shards, folder: Path, on_progress: OnProgress
) -> tuple[list[Segment], int]:
    """Where each shard lies on this host's disk, and how many bytes had to be fetched."""
    if isinstance(source, RemoteSource):
        return _copies(source, shards, folder, on_progress)
    paths = local_paths(source, shards.values(), on_progress)
    return [Segment(paths[s.file], s.offset, s.shape[0]) for s in shards.values()], 0


def _copies(
    source: RemoteSource, shards: Shards, root: Path, on_progress: OnProgress
) -> tuple[list[Segment], int]:
    """Copies each shard to a file, which gets its name only when it is whole and on the disk.

    Copies of the table's other versions are deleted. Whoever has one mapped keeps its bytes.
    """
    folder = root / _digest(source.name, min(shards))
    paths = {
        name: folder / f"{_digest(source.identity(shard.file), shard)}.rows"
        for name, shard in shards.items()
    }
    reader = RangeReader(source)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, on_progress):
            partial = folder / "partial"
            for unused in {partial, *folder.glob("*.rows")} - {*paths.values()}:
                unused.unlink(missing_ok=True)
            wanted = {n: s for n, s in shards.items() if _size(paths[n]) != _bytes(s)}
            total = sum(map(_bytes, wanted.values()))
            free = shutil.disk_usage(folder).free
            if total and total + _SPARE_BYTES > free:
                raise OSError(f"it needs {total + _SPARE_BYTES:,} bytes, and {free:,} are free")
            for name, shard in wanted.items():
                reads = strips(name, shard, 0, shard.shape[0])
                try:
                    with partial.open("wb") as file, closing(reader.stream(reads)) as found:
                        for rows in found:
                            file.write(rows.view("uint8").data)
                            on_progress("fetching a table", reader.bytes_read, total)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(paths[name])
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"cannot keep a table of {source.name} in {folder}: {error.strerror or error}. Make "
            "room, or give another --table-cache-dir."
        ) from error
    return [Segment(paths[n], 0, shard.shape[0]) for n, shard in shards.items()], reader.bytes_read


@contextmanager
def _locked(folder: Path, on_progress: OnProgress) -> Iterator[None]:
    """Locks `folder`. While it waits, it reports the holder's progress, so a stall shows."""
    with (folder / "lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                there = sum(map(_size, folder.iterdir()))
                on_progress("waiting for another worker's copy of a table", there, there)
                time.sleep(_POLL_S)
        yield


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _bytes(shard: StoredTensor) -> int:
    return shard.shape[0] * shard.row_bytes


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

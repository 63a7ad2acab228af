import errno
import os

import numpy as np
import psutil
import pytest

from workers.tables import row_store
from workers.tables.row_store import FileCutShort, RowStore, Segment

WIDTH = 150  # Many rows straddle two pages.


def cannot_tell_what_is_cached(*arguments):
    raise OSError(errno.EOPNOTSUPP, "as some file systems answer")


@pytest.fixture(params=["cached", "partly cached", "mapped", "mapped in a sandbox"])
def opened(request, tmp_path, monkeypatch):
    """A store, the rows that it should give, and one of its files."""
    if "mapped" in request.param:
        monkeypatch.setattr(os, "preadv", cannot_tell_what_is_cached)
    if "sandbox" in request.param:
        monkeypatch.setattr(row_store._LIBC, "process_vm_readv", lambda *arguments: -1)
    rows = np.random.default_rng(0).integers(0, 256, (3000, WIDTH), np.uint8)
    one, two = tmp_path / "one", tmp_path / "two"
    one.write_bytes(bytes(13) + rows[2000:].tobytes() + rows[:900].tobytes())
    two.write_bytes(rows[900:2000].tobytes())
    segments = [Segment(one, 13 + 1000 * WIDTH, 900), Segment(two, 0, 1100), Segment(one, 13, 1000)]
    store = RowStore(segments, WIDTH)
    if request.param == "partly cached":
        with two.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return store, rows, two


def test_each_row_is_read_once_and_given_in_its_places(opened):
    store, rows, _ = opened
    ids = np.random.default_rng(1).integers(0, 3000, (500, 4))
    ids[0] = 0, 899, 900, 2999
    store.read_ahead(ids[100:300])
    np.testing.assert_array_equal(store.read(ids), rows[ids])
    assert store.rows_read == len(np.unique(ids)) < ids.size
    with pytest.raises(IndexError):
        store.read(np.array([3000]))


@pytest.mark.parametrize("lost", [1, 100_000], ids=["within the last page", "whole pages"])
def test_a_file_that_is_cut_while_mapped_gives_an_error(opened, lost):
    store, rows, file = opened
    os.truncate(file, 1100 * WIDTH - lost)
    with pytest.raises(FileCutShort, match="two is cut off: expected 165000 bytes"):
        store.read(np.array([5, 1999]))
    np.testing.assert_array_equal(store.read(np.array([5])), rows[[5]])


def test_rows_that_were_read_ahead_are_not_read_again(opened):
    store, rows, file = opened
    ids = np.arange(1000, 1100)
    store.read_ahead(ids)
    os.truncate(file, 0)
    store.read_ahead(ids + 100)
    np.testing.assert_array_equal(store.read(ids[::-3]), rows[ids[::-3]])
    with pytest.raises(FileCutShort):
        store.read(ids + 100)


def test_only_the_same_rows_are_accepted_back(opened):
    store, rows, file = opened
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(whole[:-WIDTH] + bytes(WIDTH))  # A download that has reserved its space.
    with pytest.raises(OSError, match="two has other rows"):
        store.reopen()
    file.write_bytes(whole)
    store.reopen()
    np.testing.assert_array_equal(store.read(np.arange(3000)), rows)


def test_resident_pages_are_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "preadv", cannot_tell_what_is_cached)
    size, limit, file = 96 << 20, 4 << 20, tmp_path / "rows"
    file.write_bytes(b"\7" * size)
    store, before = RowStore([Segment(file, 0, size // 4096)], 4096, limit), psutil.Process()
    start = before.memory_info().shared
    for ids in np.arange(size // 4096).reshape(-1, 512):
        assert (store.read(ids) == 7).all()
    assert before.memory_info().shared - start < size / 4

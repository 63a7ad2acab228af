"""Opens the job's two files, and words what goes wrong with them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from workers.errors import ServingError


class BatchError(ServingError):
    """The job cannot start or go on, because of its files."""


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"cannot {doing}: {error.strerror or error}") from None


def open_regular(path: str, flags: int) -> int:
    """Opens a regular file only. Both are read more than once, which a pipe does not allow."""
    if "://" in path:
        raise BatchError(f"{path} is a URL; give a file, for example in a mounted bucket")
    # Without O_NONBLOCK, opening a pipe waits for its other end.
    descriptor = os.open(os.path.expanduser(path), flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise BatchError(f"{path} is a folder, a pipe or a device; give a regular file")
    os.set_blocking(descriptor, True)
    return descriptor

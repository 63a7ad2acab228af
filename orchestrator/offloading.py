"""Keeps large requests from holding up small ones, and from holding on to memory."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")

_LARGE_BYTES = 32 << 10
_COLLECTED_BYTES = 1 << 20
_UNWINDING_SECONDS = 0.1  # Until the refusal is sent, its exception is still in use.
# Few, since each competes with the event loop for the interpreter, and holds a request's memory.
_THREADS = min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
_for_large_work = ThreadPoolExecutor(_THREADS, "large-requests")
_collection_due = 0.0  # By the event loop's clock.


async def offload(size: int, work: Callable[..., _T], *arguments: object) -> _T:
    """Runs `work` on a thread, unless it is cancelled before its turn.

    `size` is the number of bytes that would take about as long to tokenize.
    """
    executor = _for_large_work if size >= _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


@contextmanager
def collected_afterwards(size: int) -> Iterator[None]:
    """Frees what a request of `size` bytes leaves in reference cycles, if it fails.

    An exception's traceback holds the request, and tasks and gRPC hold the exception. Python's own
    collector counts objects and not bytes, so it would let hundreds of megabytes lie.
    """
    global _collection_due
    try:
        yield
    except BaseException:
        loop = asyncio.get_running_loop()
        # Failures that come close together share a collection, since each holds up all threads.
        if size >= _COLLECTED_BYTES and _collection_due < loop.time() + _UNWINDING_SECONDS:
            _collection_due = loop.time() + 2 * _UNWINDING_SECONDS
            loop.call_at(_collection_due, gc.collect)
        raise

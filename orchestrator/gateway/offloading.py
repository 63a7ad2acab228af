"""Runs a request's work off the event loop, where large requests cannot hold up small ones."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

_LARGE_BYTES = 32 << 10
# Few, since each competes with the event loop for the interpreter, and holds a request's memory.
_THREADS = min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
_for_large_work = ThreadPoolExecutor(_THREADS, "large-requests")


async def offload(size: int, work: Callable[..., _T], *arguments: object) -> _T:
    """Work that is cancelled before its turn never runs.

    `size` is the number of bytes that would take about as long to tokenize.
    """
    executor = _for_large_work if size >= _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)

"""Ways to run coroutines side by side that leave no task behind."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from workers.errors import ServingError

_T = TypeVar("_T")


@contextmanager
def background(work: Awaitable[_T]) -> Iterator[asyncio.Future[_T]]:
    """Runs `work` during the block. If the block leaves without it, so does its failure."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def first_of(*works: Awaitable[object]) -> None:
    """Ends as the first of them does, once the others have been cancelled and have cleaned up."""
    ended = await _run_until(asyncio.FIRST_COMPLETED, works)
    ended[0].result()


async def all_of(*works: Awaitable[_T]) -> list[_T]:
    """Their results. If one fails, it raises once the others are cancelled and cleaned up."""
    if len(works) == 1:
        return [await works[0]]
    return [task.result() for task in await _run_until(asyncio.FIRST_EXCEPTION, works)]


async def _run_until(when: str, works: Iterable[Awaitable[_T]]) -> list[asyncio.Future[_T]]:
    """The tasks that had ended by then, in order."""
    tasks: list[asyncio.Future[_T]] = []
    try:
        with ExitStack() as stack:
            tasks += (stack.enter_context(background(work)) for work in works)
            done, _ = await asyncio.wait(tasks, return_when=when)
            return [task for task in tasks if task in done]
    finally:
        await asyncio.wait(tasks)


async def poll(look: Callable[[], _T], timeout_s: float, every_s: float = 0.05) -> _T:
    """The first true result of `look`, or its last one if the time runs out."""
    deadline = time.monotonic() + timeout_s
    while not (found := look()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(every_s)
    return found


def in_daemon_thread(work: Callable[[], _T], name: str) -> asyncio.Future[_T]:
    """Runs a call that cannot be interrupted and may never return.

    In the loop's own pool, one that is stuck would keep a thread from others, and hold up the exit.
    """
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            result.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return asyncio.wrap_future(result)


async def within(seconds: float, doing: str, work: Awaitable[_T]) -> _T:
    try:
        return await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise ServingError(f"{doing} took more than {seconds:g} s (--startup-timeout)") from None

"""Makes sure that a failure in the controller's background work is never only logged.

A failure goes to the smallest part that can be given up: a request, an engine core, or else the
server. This module is the last of those, for work whose result nobody awaits.
"""

import asyncio
import logging
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from types import FrameType
from typing import Any

from sliceway import SlicewayError
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_OUR_MODULES = ("orchestrator.", "workers.")
_FOR_USERS = ("orchestrator.api", "orchestrator.offline.llm")  # What these raise is their caller's.


def report_fault(what: str, error: BaseException) -> str:
    """Logs an unexpected exception, and returns the cause that requests and health are given.

    The exception's own message is left out of both, since it may quote a prompt.
    """
    cause = f"{what} failed with an unexpected {type(error).__name__}"
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("In the controller, %s at\n%s", cause, frames)
    return f"{cause}; see the server's log"


class Alarm:
    """Interrupts a block of async code, from any thread, because the server cannot go on."""

    def __init__(self) -> None:
        self.cause = ""  # The first one.
        self._loop = asyncio.get_running_loop()
        self._scope: asyncio.Timeout | None = None

    def sound(self, cause: str) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._interrupt, cause)

    def _interrupt(self, cause: str) -> None:
        if self._scope is not None and not self.cause:
            self.cause = cause
            self._scope.reschedule(self._loop.time())

    @asynccontextmanager
    async def armed(self) -> AsyncIterator[None]:
        """Cancels the block once the alarm sounds, and then raises `ServingError`.

        Besides calls of `sound`, any callback, task or thread of ours sets it off by ending with
        an exception that nobody takes.
        """
        try:
            with _unhandled_faults(self.sound):
                async with asyncio.timeout(None) as self._scope:
                    yield
        except TimeoutError:
            if not self.cause:
                raise
            raise ServingError(self.cause) from None
        finally:
            self._scope = None


def start_vital(work: Awaitable[None], what: str) -> asyncio.Future[None]:
    """Starts a task that the server cannot do without, and that is awaited only at the end.

    The loop would not hear of its failure, because a reference to the task is kept.
    """

    def check(task: asyncio.Future[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            context = {"message": f"{what} failed", "exception": error, "vital": what}
            task.get_loop().call_exception_handler(context)

    task = asyncio.ensure_future(work)
    task.add_done_callback(check)
    return task


@contextmanager
def _unhandled_faults(sound: Callable[[str], None]) -> Iterator[None]:
    """Reports the exceptions that end our callbacks, tasks and threads, and passes others on."""

    def reported(error: BaseException | None, what: str | None = None) -> bool:
        if error is None or not (what := what or _our_failed_work(error)):
            return False
        sound(report_fault(what, error))
        return True

    def in_loop(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not reported(context.get("exception"), context.get("vital")):
            loop.default_exception_handler(context)

    def in_thread(ending: threading.ExceptHookArgs) -> None:
        if not reported(ending.exc_value):
            thread_hook(ending)

    loop = asyncio.get_running_loop()
    loop_handler, thread_hook = loop.get_exception_handler(), threading.excepthook
    loop.set_exception_handler(in_loop)
    threading.excepthook = in_thread
    try:
        yield
    finally:
        loop.set_exception_handler(loop_handler)
        threading.excepthook = thread_hook


def _our_failed_work(error: BaseException) -> str | None:
    """The outermost function of ours that the exception left, if the server has to stop for it.

    A client must not be able to stop the server. So a refusal whose request has gone does not
    count, nor does the failure of one connection, which asyncio closes.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SlicewayError) or any(map(_serves_a_connection, frames)):
        return None
    for frame in frames:
        if (module := frame.f_globals.get("__name__", "")).startswith(_OUR_MODULES):
            return None if module in _FOR_USERS else f"background work ({frame.f_code.co_qualname})"
    return None


def _serves_a_connection(frame: FrameType) -> bool:
    return isinstance(frame.f_locals.get("self"), asyncio.BaseProtocol)

"""Runs the controller on a thread of a program that has other things to do."""

import asyncio
import concurrent.futures
import gc
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, TypeVar

import ray

from orchestrator.cli.terminal import ProgressDisplay
from orchestrator.config.settings import RANDOM_WEIGHTS, Settings, UsageError
from orchestrator.frontend.generation import Generator
from orchestrator.server import Ready, run_server
from orchestrator.tasks import first_of
from workers.checkpoint.remote.retries import end_pauses
from workers.errors import ServingError
from workers.messages.startup import WeightsFactory

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_POLL_S = 0.1  # How soon a progress bar moves, and Ctrl-C is heard.
_STOP_TIMEOUT_S = 90
_owns_ray = threading.Lock()  # A process has one connection to Ray.


class ControllerThread:
    """The controller's thread and event loop. A caller's own loop is never touched."""

    def __init__(self, model: str, settings: Settings, weights: WeightsFactory | None) -> None:
        is_borrowed = ray.is_initialized() and not _owns_ray.locked()
        address = settings.ray_address
        if is_borrowed and address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise UsageError("this program is connected to another Ray; leave out ray_address")
        if not (is_borrowed or _owns_ray.acquire(blocking=False)):
            raise UsageError(
                "another LLM is open, and Ray would end with it. Close it first, or call "
                "ray.init() before making either."
            )
        self.settings = replace(settings, ray_address="auto") if is_borrowed else settings
        self.room = asyncio.Semaphore(settings.max_queued_requests)
        self.ready: Future[Generator] = Future()
        self._ended: Future[None] = Future()
        self._stopping = asyncio.Event()
        self._loop = asyncio.new_event_loop()

        def run() -> None:
            try:
                with ExitStack() as stack:
                    stack.callback(gc.unfreeze)
                    if not is_borrowed:
                        stack.callback(_owns_ray.release)
                    runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: self._loop))
                    stack.callback(end_pauses)
                    runner.run(self._serve(model, weights))
                self._ended.set_exception(ServingError("this LLM is closed"))
            except BaseException as error:
                self._ended.set_exception(error)

        self._thread = threading.Thread(target=run, name="controller", daemon=True)
        self._thread.start()

    def call(
        self,
        work: Callable[[], Coroutine[Any, Any, _T]],
        on_wait: Callable[[], None] = lambda: None,
    ) -> _T:
        """Runs `work` on the controller's loop. An interruption, such as Ctrl-C, cancels it."""
        if self._stopping.is_set() or self._loop.is_closed():
            self._ended.result()
        running = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return self.wait(running, on_wait)
        finally:
            if not self._loop.is_closed():
                running.cancel()

    def wait(self, awaited: Future[_T], on_wait: Callable[[], None] = lambda: None) -> _T:
        """Returns its result, or raises why the controller ended. That has its own deadlines."""
        either: list[Future[Any]] = [awaited, self._ended]
        while not (awaited.done() and not awaited.cancelled()):
            if self._ended.done():
                self._ended.result()
            concurrent.futures.wait(either[awaited.cancelled() :], _POLL_S, "FIRST_COMPLETED")
            on_wait()
        return awaited.result()

    def stop(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:  # The collector may call it there.
            self._thread.join(_STOP_TIMEOUT_S)

    async def _serve(self, model: str, weights: WeightsFactory | None) -> None:
        async def use(server: Ready) -> None:
            display.close()
            self.ready.set_result(server.backend.generator())
            await self._stopping.wait()

        if self.settings.random_weights:
            logger.warning(RANDOM_WEIGHTS)
        with closing(ProgressDisplay()) as display:
            serving = run_server(model, self.settings, weights, display.show, use, has_ports=False)
            await first_of(serving, self._stopping.wait())

"""Works through the lines that are left, and records each as soon as it ends."""

import asyncio
import logging
from collections.abc import Callable

from orchestrator.batch.asking import Unavailable, ask
from orchestrator.batch.job import BatchJob
from orchestrator.batch.lines import BadLine, RequestLine
from orchestrator.batch.records import reply_record, request_id
from orchestrator.batch.window import Window
from orchestrator.config.settings import Settings
from orchestrator.frontend.generation import Backend
from orchestrator.tasks import first_of

logger = logging.getLogger(__name__)

_TICK_S = 1

# Takes the number of records, how many of them are errors, and the tokens made in this run.
ShowLines = Callable[[int, int, int], None]


class Runner:
    def __init__(self, job: BatchJob, backend: Backend, settings: Settings) -> None:
        self._job, self._backend = job, backend
        self._window, self._drain_timeout = Window(settings), settings.drain_timeout
        self._open: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        self._refused = False
        self._tokens = 0

    async def run(self, drain: asyncio.Event, show: ShowLines) -> None:
        """Once `drain` is set, no line starts. Those that do not end in time get no record."""

        async def deadline() -> None:
            await drain.wait()
            await asyncio.sleep(self._drain_timeout)

        try:
            await first_of(self._feed(drain), deadline(), self._tick(show))
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)

    async def _feed(self, drain: asyncio.Event) -> None:
        lines, more = self._job.lines_left(), True
        while True:
            feeding = not (drain.is_set() or self._refused)
            if not self._ended.empty():
                await self._reap()
            elif feeding and (request := self._window.take()):
                task = asyncio.create_task(self._answer(request))
                task.add_done_callback(self._ended.put_nowait)
                self._open.add(task)
            elif feeding and more and self._window.wants_more:
                line = await asyncio.to_thread(next, lines, None)
                if line is None:
                    more = False
                elif isinstance(line, BadLine):
                    self._job.reject(line)
                else:
                    self._window.offer(line)
            elif self._open:
                await self._reap()
            else:
                return

    async def _reap(self) -> None:
        task = await self._ended.get()
        self._open.remove(task)
        task.result()

    async def _answer(self, line: RequestLine) -> None:
        digest = self._job.survey.digest
        try:
            reply = await ask(self._backend, line, request_id(digest, line.number))
        except Unavailable:
            self._refused = True
            return
        finally:
            self._window.release(line)
        if reply is None:
            logger.warning("Line %d is left for the next run: the server is too busy", line.number)
            return
        self._job.ledger.append(reply_record(digest, line, reply))
        self._tokens += reply.body.get("usage", {}).get("completion_tokens", 0)

    async def _tick(self, show: ShowLines) -> None:
        ledger = self._job.ledger
        while True:
            show(ledger.num_records, ledger.num_failed, self._tokens)
            await asyncio.sleep(_TICK_S)
            await asyncio.to_thread(ledger.sync)

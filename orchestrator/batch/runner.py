"""Works through the lines that are left, and records each as soon as it ends."""

import asyncio
import logging
from collections.abc import Callable

from grpc import StatusCode

from orchestrator.batch.job import BatchJob, request_id
from orchestrator.batch.source import CHAT_URL, BadLine, RequestLine
from orchestrator.config.settings import Settings
from orchestrator.frontend.generation import Backend
from orchestrator.frontend.stats import note_failure
from orchestrator.gateway.http.chat import CHAT
from orchestrator.gateway.http.completions import COMPLETIONS
from orchestrator.gateway.http.exchange import open_exchange
from orchestrator.gateway.http.protocol import Json, error_body, error_status
from orchestrator.limits import retry_overloaded
from orchestrator.tasks import first_of
from sliceway import SlicewayError

logger = logging.getLogger(__name__)

_TICK_S = 1
_RETRIES = 9
_MOST_SEQS_BY_DEFAULT = 256
_MOST_HELD = 256

# Takes the number of records, how many of them are errors, and the tokens made in this run.
ShowLines = Callable[[int, int, int], None]


class Window:
    """Decides which lines are open. It counts choices, since each is a request to the router.

    It keeps as many waiting as can run, and never more open than the queue takes: in a recovery,
    all have to wait. A line too large for the room that is left is held, and smaller ones pass it.
    """

    def __init__(self, settings: Settings) -> None:
        running = (settings.max_num_seqs or _MOST_SEQS_BY_DEFAULT) * settings.data_parallel_size
        self._limit = settings.max_queued_requests
        self._enough = min(2 * running, self._limit)
        self._held: list[RequestLine] = []
        self.open_choices = 0

    @property
    def wants_more(self) -> bool:
        return self.open_choices < self._enough and len(self._held) < _MOST_HELD

    def offer(self, line: RequestLine) -> None:
        self._held.append(line)

    def take(self) -> RequestLine | None:
        """The first line that may start now. It is open until it is released."""
        if self.open_choices < self._enough:
            for index, line in enumerate(self._held):
                if self.open_choices + line.choices <= self._limit:
                    self.open_choices += line.choices
                    return self._held.pop(index)
        return None

    def release(self, line: RequestLine) -> None:
        self.open_choices -= line.choices


class Runner:
    def __init__(self, job: BatchJob, backend: Backend, settings: Settings) -> None:
        self._job = job
        self._backend = backend
        self._window = Window(settings)
        self._drain_timeout = settings.drain_timeout
        self._open: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        self._refused = False
        self._tokens = 0

    async def run(self, drain: asyncio.Event, show: ShowLines) -> None:
        """Answers lines until `drain` is set. Those that do not then end in time get no record."""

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
        lines = self._job.lines_left()
        more = True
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
                    self._job.record(line)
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
        """Records the line's reply, unless it fails for a reason that is not the line's own."""
        try:
            body = await retry_overloaded(lambda: self._ask(line), _RETRIES)
        except SlicewayError as error:
            if error.code is StatusCode.UNAVAILABLE:
                self._refused = True
            elif error.code is StatusCode.RESOURCE_EXHAUSTED:
                logger.warning(
                    "Line %d is left for the next run: the server is too busy", line.number
                )
            else:
                self._job.record(line, error_status(error), error_body(error))
        else:
            self._job.record(line, 200, body)
            self._tokens += body["usage"]["completion_tokens"]
        finally:
            self._window.release(line)

    async def _ask(self, line: RequestLine) -> Json:
        name = request_id(self._job.survey.digest, line.number)
        endpoint = CHAT if line.url == CHAT_URL else COMPLETIONS
        try:
            async with open_exchange(self._backend, endpoint, line.body, name) as exchange:
                return await exchange.whole()
        except Exception as failure:
            raise note_failure(self._backend.metrics, name, failure) from None

    async def _tick(self, show: ShowLines) -> None:
        ledger = self._job.ledger
        while True:
            show(ledger.num_records, ledger.num_failed, self._tokens)
            await asyncio.sleep(_TICK_S)
            await asyncio.to_thread(ledger.sync)

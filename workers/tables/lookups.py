"""Works out, outside the compiled step, what a step needs of a stage's tables."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from workers.messages.startup import TableUse
from workers.messages.steps import Chunk
from workers.tables.opening import Table

Inputs = dict[str, NDArray[Any]]


class Lookups:
    """Reads a step's rows on a thread as soon as it arrives, while earlier steps still run."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._reading = ThreadPoolExecutor(1, "rows")
        self._ahead: deque[Future[None]] = deque()
        self._seconds_waited = 0.0

    def begin(self, chunks: Sequence[Chunk]) -> Future[Inputs]:
        """Starts on a step's rows. Raises what reading ahead for an earlier step has raised."""
        while self._ahead and self._ahead[0].done():
            self._ahead.popleft().result()
        begun = self._reading.submit(lambda: {t.key: t.look_up(chunks) for t in self._tables})
        if any(chunk.upcoming for chunk in chunks):  # Those are read while this step runs.
            self._ahead.extend(self._reading.submit(t.look_ahead, chunks) for t in self._tables)
        return begun

    def finish(self, begun: Future[Inputs]) -> Inputs:
        """Waits for the rows, under the deadline that the controller has for the step."""
        began = time.perf_counter()
        inputs = begun.result()
        self._seconds_waited += time.perf_counter() - began
        return inputs

    def use(self) -> TableUse:
        fault = next((table.fault for table in self._tables if table.fault), "")
        return TableUse(sum(t.rows_read for t in self._tables), self._seconds_waited, fault)

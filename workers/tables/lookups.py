"""Works out, outside the compiled step, what a step needs of a stage's tables."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.errors import CheckpointError
from workers.messages.startup import TableUse
from workers.messages.steps import Chunk
from workers.specs.tables import NgramSpec
from workers.tables.hashing import NgramHash
from workers.tables.row_store import Bytes, FileCutShort, Ids

Inputs = dict[str, NDArray[Any]]

_NOT_A_NUMBER = 0xFF  # In every float dtype, when all bytes are this.


class Rows(Protocol):
    rows_read: int

    def read_ahead(self, ids: Ids) -> None: ...

    def read(self, ids: Ids) -> Bytes: ...

    def reopen(self) -> None: ...


class Table:
    """Without `rows`, it is on the devices, and a step needs only the ids of its rows.

    If a file breaks, the step still has to run, since the stage's other hosts run it. So its rows
    become NaN, which fails just their requests, and `fault` says why. But our own copy of a remote
    table can be fetched again, so for that the worker fails and is replaced.
    """

    def __init__(
        self, key: str, tables: NgramSpec, hashed: NgramHash, rows: Rows | None, is_copy: bool
    ) -> None:
        self.key, self._tables, self._hash = key, tables, hashed
        self._rows, self._is_copy = rows, is_copy
        self.fault = ""

    @property
    def rows_read(self) -> int:
        return self._rows.rows_read if self._rows else 0

    def look_up(self, chunks: Sequence[Chunk]) -> NDArray[Any]:
        ids = self._hash.rows([(chunk.before, chunk.token_ids) for chunk in chunks])
        if self._rows is None:
            return ids.astype(np.int32)
        return self._read(ids).reshape(len(ids), -1).view(self._tables.bits_dtype)

    def look_ahead(self, chunks: Sequence[Chunk]) -> None:
        runs = [([*c.before, *c.token_ids], c.upcoming) for c in chunks if c.upcoming]
        if runs and self._rows is not None and not self.fault:
            self._rows.read_ahead(self._hash.rows(runs))

    def _read(self, ids: Ids) -> Bytes:
        assert self._rows is not None
        try:
            if self.fault:  # The file may have been put back.
                self._rows.reopen()
                self.fault = ""
            return self._rows.read(ids)
        except (FileCutShort, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            self.fault = f"a file of the model's n-gram table broke while it was served: {cause}"
            if self._is_copy:
                raise CheckpointError(self.fault) from error
            return np.full((*ids.shape, self._tables.row_bytes), _NOT_A_NUMBER, np.uint8)


class Lookups:
    """A step's rows are read from when it arrives, while earlier steps or stages still run."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._reading = ThreadPoolExecutor(1, "rows")
        self._ahead: deque[Future[None]] = deque()
        self._seconds_waited = 0.0

    def begin(self, chunks: Sequence[Chunk]) -> Future[Inputs]:
        """Raises what reading ahead for an earlier step has raised."""
        while self._ahead and self._ahead[0].done():
            self._ahead.popleft().result()
        begun = self._reading.submit(lambda: {t.key: t.look_up(chunks) for t in self._tables})
        for table in self._tables if any(chunk.upcoming for chunk in chunks) else ():
            # While this step runs.
            self._ahead.append(self._reading.submit(table.look_ahead, chunks))
        return begun

    def finish(self, begun: Future[Inputs]) -> Inputs:
        """It has no deadline of its own: the controller times the step."""
        began = time.perf_counter()
        inputs = begun.result()
        self._seconds_waited += time.perf_counter() - began
        return inputs

    def use(self) -> TableUse:
        fault = next((table.fault for table in self._tables if table.fault), "")
        return TableUse(sum(t.rows_read for t in self._tables), self._seconds_waited, fault)

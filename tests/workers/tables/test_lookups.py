"""The thread that reads a step's rows."""

import numpy as np
import pytest

from workers.messages.steps import Chunk
from workers.tables.table import Lookups


def test_a_failure_in_reading_ahead_fails_a_later_step():
    class Table:
        key = "rows"

        def look_up(self, chunks):
            return np.zeros(1)

        def look_ahead(self, chunks):
            raise IndexError("no such row")

    lookups = Lookups([Table()])
    chunks = [Chunk([1], 0, neighbours=((), (2,)))]
    with pytest.raises(IndexError, match="no such row"):
        for _ in range(3):  # The second step's rows are read after the first has read ahead.
            lookups.finish(lookups.begin(chunks))

"""Where a host's time goes."""

import threading
import time

from workers.messages import TimeSpent


class Timesheet:
    """Each moment counts once: as compute if any goes on, else as transfer, else as idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since = time.perf_counter()
        self._seconds = [0.0, 0.0, 0.0]
        self._computing = self._transferring = 0

    def note(self, computing: int = 0, transferring: int = 0) -> None:
        """How many of each begin now, or if negative end. Any thread may call it."""
        with self._lock:
            now = time.perf_counter()
            column = 0 if self._computing else 1 if self._transferring else 2
            self._seconds[column] += now - self._since
            self._since = now
            self._computing += computing
            self._transferring += transferring

    def read(self) -> TimeSpent:
        self.note()
        return TimeSpent(*self._seconds)

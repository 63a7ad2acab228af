"""Decides which lines are open. It counts choices, since each is a request to the router."""

from orchestrator.batch.lines import RequestLine
from orchestrator.config.settings import Settings

_MOST_SEQS_BY_DEFAULT = 256
_MOST_HELD = 256


class Window:
    """Keeps as many choices waiting as can run, and never more open than the queue takes.

    All that are open may have to wait at once, as in a recovery. A line too large for the room that
    is left is held, and smaller ones pass it.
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

"""Wakes readers a few at a time, so that the event loop keeps coming back to the pipeline."""

import asyncio
from collections import OrderedDict

_PER_TURN = 8  # Each takes about a tenth of a millisecond to send its tokens.
_MOST_TURNS = 32  # Or readers would fall so far behind that they count as stalled.


class Waker:
    """Waking all of a step's readers at once would hold up the next step until they are done.

    When they cannot keep up, each finds several tokens in its turn, and sends them as one.
    """

    def __init__(self) -> None:
        self._queue: OrderedDict[asyncio.Event, None] = OrderedDict()

    def wake(self, event: asyncio.Event) -> None:
        """Sets the event soon, after those that were named before it."""
        if not self._queue:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._queue[event] = None  # One that is there already keeps its place.

    def _take_turn(self) -> None:
        waiting = len(self._queue)
        for _turn in range(min(max(_PER_TURN, waiting // _MOST_TURNS), waiting)):
            event, _ = self._queue.popitem(last=False)
            event.set()
        if self._queue:
            asyncio.get_running_loop().call_soon(self._take_turn)

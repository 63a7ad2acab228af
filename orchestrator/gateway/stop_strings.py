"""Finds stop strings in streamed text, and holds back what may turn out to be one."""

from collections.abc import Sequence


class StopMatcher:
    """The text ends before the stop string that is complete first, however it is split up."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def push(self, text: str, may_match: bool = True) -> str:
        """The text that is now safe to send."""
        if not self._stops:
            return text
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_match:
            self.matched, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The near-match that was held back, when the output ends for another reason."""
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at

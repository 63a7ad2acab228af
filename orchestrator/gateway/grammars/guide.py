"""Follows one request's output through its grammar."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from llguidance import LLMatcher

_EXPLANATIONS = {
    "NoExtensionBias": "no text can satisfy it from here",
    "symbols.len()": "the grammar is too large; the limit is about 65,000 symbols",
}


def explain(matcher: LLMatcher) -> str:
    """llguidance's error, without its excerpts from a grammar that the user never saw."""
    error = matcher.get_error().removesuffix("\n<non-verbose/>")
    if error.startswith("at "):
        error = error.partition(": ")[2]
    lines = [line.strip() for line in error.splitlines()]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    cause = (causes or lines or [""])[0].partition(". Enable")[0][:300]
    return next((plain for sign, plain in _EXPLANATIONS.items() if sign in cause), cause)


class GrammarGuide:
    """Masks are worked out on `threads`, so a slow one holds up only its own request."""

    def __init__(self, matcher: LLMatcher, mask: bytes, threads: Executor) -> None:
        self._matcher, self._threads = matcher, threads
        self.mask: bytes | None = mask
        self.masks_ahead: list[bytes] = []
        self.on_ready: Callable[[], None] = lambda: None
        # Once this is set, the mask allows only the end of the output.
        self.error = ""

    def advance(
        self, token_ids: Sequence[int], guesses: Sequence[int] = ()
    ) -> asyncio.Future[None]:
        def work() -> None:
            self._matcher.consume_tokens(list(token_ids))
            mask = self._matcher.compute_bitmask()
            if self._matcher.is_error():
                self.error = explain(self._matcher)
            self.masks_ahead = [] if self.error else self._look_ahead(list(guesses))
            self.mask = mask

        self.mask = None
        future = asyncio.get_running_loop().run_in_executor(self._threads, work)
        future.add_done_callback(lambda _: self.on_ready())
        return future

    def _look_ahead(self, guesses: list[int]) -> list[bytes]:
        if not guesses:
            return []
        # An error is for good, and one behind a wrong guess must not end the request.
        matcher, masks = self._matcher.deep_copy(), []
        for token in guesses[: matcher.validate_tokens(guesses)]:
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
        return masks

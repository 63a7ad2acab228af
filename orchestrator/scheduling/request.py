"""A request, as the scheduler sees it."""

import copy
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.scheduling.pages import page_key
from workers.messages import Sampling, TokenLogprobs

FinishReason = Literal["stop", "length"]

# A request that was in flight at two failures in a row runs alone. It is failed at the second
# failure after that, since a host may well be lost by chance at the first.
STRIKES_TO_ISOLATE, STRIKES_TO_FAIL = 2, 4

_arrivals = itertools.count()


class Request:
    """Its tokens and settings describe it fully. Its pages can be dropped and computed again."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int,
        stop_ids: frozenset[int] = frozenset(),
        priority: int = 0,
        cache_scope: bytes = b"",
    ) -> None:
        self.token_ids = array("i", prompt)  # The prompt, then the output.
        self.prompt_len = len(prompt)
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.stop_ids = stop_ids
        self.rank = (priority, next(_arrivals))  # The lowest is served first.
        self.finished = False
        self.num_cached_tokens: int | None = None  # Of the prompt, when it was first admitted.

        self.strikes = 0  # Failures of the pipeline with it in flight, since it last decoded.
        # Requests share pages only within a scope. The first key is the scope's own.
        self._keys = [page_key(cache_scope, array("i"))]
        self._forget_pages()

    def _forget_pages(self) -> None:
        self.pages = array("i")
        self.num_scheduled = 0  # Tokens that are in the pages, or in a step on its way there.
        self.num_published = 0  # Pages offered to the prefix cache.
        self.steps_in_flight = 0
        self._tokens_here = 0

    def anew(self) -> "Request":
        """The same request as far as it has got, for a scheduler that has never seen it."""
        twin = copy.copy(self)
        twin.token_ids, twin._keys = self.token_ids[:], self._keys[:]
        twin.finished = False
        twin._forget_pages()
        return twin

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    @property
    def num_unscheduled(self) -> int:
        return len(self.token_ids) - self.num_scheduled

    def page_key(self, number: int, page_size: int) -> bytes:
        """The prefix cache's name for the page of that number, which must be full."""
        while (known := len(self._keys) - 1) <= number:
            tokens = self.token_ids[known * page_size : (known + 1) * page_size]
            self._keys.append(page_key(self._keys[-1], tokens))
        return self._keys[number + 1]

    def append(self, token: int) -> FinishReason | None:
        self.token_ids.append(token)
        self._tokens_here += 1
        if self._tokens_here > 1:  # It has got through both a prefill and a decode.
            self.strikes = 0
        if token in self.stop_ids:
            return "stop"
        return "length" if len(self.token_ids) - self.prompt_len >= self.max_tokens else None


@dataclass(slots=True)
class Update:
    """What a step did for a request. One with a finish reason or an error is its last."""

    request: Request
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None = None
    error: str | None = None

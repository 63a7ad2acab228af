"""Follows the choices of one request through its grammar."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from orchestrator import limits
from orchestrator.limits import invalid
from orchestrator.text.grammars.compiler import (
    GrammarCompiler,
    GrammarProcess,
    GrammarSource,
    ProcessLost,
)
from orchestrator.text.grammars.matching import TOO_COMPLEX, Advance, Masks, Move
from sliceway import SlicewayError

_MOVES_AT_ONCE = 64  # A reply of masks is then a few megabytes at most.


class GrammarGuide:
    """The masks for one choice, as the scheduler's `Guide`."""

    def __init__(self, grammar: "RequestGrammar", choice: int, mask: bytes) -> None:
        self._grammar = grammar
        self._choice = choice
        self.mask: bytes | None = mask
        self.masks_ahead: list[bytes] = []
        self.on_ready: Callable[[], None] = lambda: None
        # Once this is set, the mask means nothing, and the choice has to be failed.
        self.error: Exception | None = None
        self.rejected = False  # The error is that it was given tokens outside the grammar.

    def advance(
        self, token_ids: Sequence[int], draft_ids: Sequence[int] = ()
    ) -> asyncio.Future[None]:
        self.mask = None
        return self._grammar.submit(self, Move(self._choice, list(token_ids), list(draft_ids)))

    def take(self, result: Masks, error: Exception | None) -> None:
        self.mask, *self.masks_ahead = result.masks
        if result.error:
            self.error = _cannot_follow(result.error)
            self.rejected = result.rejected
        self.error = self.error or error
        self.on_ready()


class RequestGrammar:
    """One request's use of a grammar. Its choices share a process, and so a memory budget.

    The process is forked only when a first token has come, so a request in the queue has none.
    """

    def __init__(self, compiler: GrammarCompiler, source: GrammarSource, first_mask: bytes) -> None:
        self._compiler = compiler
        self._source = source
        self._first_mask = first_mask
        self._choices = itertools.count()
        self._process: GrammarProcess | None = None
        self._error: SlicewayError | None = None
        self._waiting: list[tuple[GrammarGuide, Move, asyncio.Future[None]]] = []
        self._working: asyncio.Task[None] | None = None

    async def guide(self, output: Sequence[int] = ()) -> GrammarGuide:
        """The guide of a further choice, which starts after the `output` that it has so far."""
        guide = GrammarGuide(self, next(self._choices), self._first_mask)
        if output:
            await guide.advance(output)
            if guide.rejected:
                raise invalid("cannot resume: these tokens do not follow the grammar")
        return guide

    def submit(self, guide: GrammarGuide, move: Move) -> asyncio.Future[None]:
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((guide, move, done))
        if self._working is None:
            self._working = asyncio.create_task(self._work())
        return done

    def close(self) -> None:
        """Ends the process, even in the middle of a mask."""
        self._error = self._error or invalid("the request has ended")
        self._process = None
        if self._working is not None:
            self._working.cancel()
        for _, _, done in self._waiting:
            if not done.done():
                done.set_result(None)
        self._waiting.clear()

    async def _work(self) -> None:
        """Computes the waiting masks. A failure of ours, not the grammar's, goes to the waiters."""
        try:
            while batch := self._waiting[:_MOVES_AT_ONCE]:
                results = await self._compute([move for _, move, _ in batch])
                for (guide, _, done), result in zip(batch, results, strict=True):
                    guide.take(result, self._error)
                    if not done.done():
                        done.set_result(None)
                del self._waiting[: len(batch)]
        except Exception as failure:
            for _, _, done in self._waiting:
                if not done.done():
                    done.set_exception(failure)
            self._waiting.clear()
        finally:
            self._working = None

    async def _compute(self, moves: list[Move]) -> list[Masks]:
        if self._error is None:
            try:
                self._process = self._process or await self._compiler.fork(self._source)
                return (await self._process.call(Advance(moves), limits.GRAMMAR_SECONDS)).results
            except ProcessLost:
                limit = f"{limits.GRAMMAR_BYTES >> 20} MiB, for all of a request's choices"
                self._error = _cannot_follow(f"the limit is {limit}, and {TOO_COMPLEX}")
            except TimeoutError:
                limit = f"{limits.GRAMMAR_SECONDS} s for a token"
                self._error = _cannot_follow(f"the limit is {limit}, and {TOO_COMPLEX}")
            except SlicewayError as error:
                self._error = error
        # Any mask gets a choice one more step, after which its reader finds the error.
        return [Masks([self._first_mask]) for _ in moves]


def _cannot_follow(cause: str) -> SlicewayError:
    return invalid(f"the grammar could not be followed to the end: {cause}")

"""Compiles grammars for one vocabulary within a budget of memory and time, and caches them."""

import asyncio
import hashlib
import logging
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
from llguidance import LLTokenizer

from orchestrator import limits
from orchestrator.limits import invalid, overloaded
from orchestrator.text.grammars.matching import (
    TOO_COMPLEX,
    Budget,
    Compile,
    Constraint,
    LoadVocabulary,
)
from orchestrator.text.grammars.processes import (
    CannotStart,
    GrammarProcess,
    ProcessLost,
    RootProcess,
)
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tools.toolbox import Toolbox
from sliceway.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 32
_CACHED_BYTES = 128 << 20
# Every grammar is tried under this first. The few that need more begin again, in a queue of their
# own, so they cannot hold up the rest.
_SMALL = Budget(memory_bytes=32 << 20, cpu_seconds=0.25)
# In each queue. More would take cores from the streams.
_AT_ONCE = min(max(len(os.sched_getaffinity(0)) // 2, 1), 4)


class GrammarSource:
    """All that a request's grammar is made from. Like prefixes, grammars are cached in a salt."""

    def __init__(self, options: pb.GenerationOptions, toolbox: Toolbox | None) -> None:
        kind = options.WhichOneof("structure")
        structure = pb.GenerationOptions(**{kind: getattr(options, kind)} if kind else {})
        _check_size(structure)
        self.constraint = msgspec.json.encode(Constraint(structure.SerializeToString(), toolbox))
        self.key = hashlib.sha256(self.constraint).digest(), options.cache_salt


def _check_size(structure: pb.GenerationOptions) -> None:
    """Before it is copied to another process."""
    for what, size in (
        ("JSON schema", len((structure.json_schema or structure.strict_json_schema).encode())),
        ("regex", len(structure.regex.encode())),
        ("choices", structure.choice.ByteSize()),
    ):
        limits.check(f"the size in bytes of the {what}", size, limits.SCHEMA_BYTES)


@dataclass(frozen=True)
class CompiledGrammar:
    process: GrammarProcess
    first_mask: bytes
    memory_bytes: int


class GrammarCompiler:
    """Its methods raise `SlicewayError`. No process is started before the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        text, size = tokenizer.to_json(), max(vocab_size, tokenizer.size)
        self._vocabulary = LLTokenizer(text, n_vocab=size, eos_token=sorted(eos_ids))
        # llguidance takes any added token in angle brackets for a special one.
        self.markers = {
            content: token
            for content, token in tokenizer.added_ids.items()
            if self._vocabulary.is_special_token(token) and token not in eos_ids
        }
        self._load_vocabulary = LoadVocabulary(text.encode(), size, sorted(eos_ids), self.markers)
        self._root: RootProcess | None = None
        self._starting: asyncio.Task[RootProcess] | None = None
        self._cache: OrderedDict[tuple[bytes, str], CompiledGrammar] = OrderedDict()
        self._small_slots = asyncio.Semaphore(_AT_ONCE)
        self._large_slots = asyncio.Semaphore(_AT_ONCE)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    async def compile(self, source: GrammarSource) -> CompiledGrammar:
        if compiled := self._cached(source):
            return compiled
        try:
            async with _turn(self._small_slots):
                return self._cached(source) or await self._compile(source, _SMALL)
        except (ProcessLost, TimeoutError):
            pass
        try:
            async with _turn(self._large_slots):
                budget = Budget(limits.GRAMMAR_BYTES)
                return self._cached(source) or await self._compile(source, budget)
        except ProcessLost:
            limit = f"{limits.GRAMMAR_BYTES >> 20} MiB"
        except TimeoutError:
            limit = f"{limits.GRAMMAR_SECONDS} s"
        raise invalid(
            f"the schema, regex or tools cannot be compiled in {limit}, the limit: {TOO_COMPLEX}"
        )

    async def fork(self, source: GrammarSource) -> GrammarProcess:
        """A new process with the grammar in it, which is compiled again if it is not cached."""
        for _ in range(2):
            compiled = await self.compile(source)
            try:
                return await compiled.process.fork()
            except (ProcessLost, CannotStart) as error:
                cause = str(error)
                self._cache.pop(source.key, None)
        raise _no_process(cause)

    def _cached(self, source: GrammarSource) -> CompiledGrammar | None:
        if source.key in self._cache:
            self._cache.move_to_end(source.key)
        return self._cache.get(source.key)

    async def _compile(self, source: GrammarSource, budget: Budget) -> CompiledGrammar:
        process = await self._fork_root()
        command = Compile(source.constraint, budget, limits.GRAMMAR_BYTES)
        reply = await process.call(command, limits.GRAMMAR_SECONDS)
        if reply.refusal:
            process.close()
            raise invalid(reply.refusal)
        compiled = CompiledGrammar(process, reply.results[0].masks[0], reply.memory_bytes)
        if compiled.memory_bytes <= _CACHED_BYTES:
            self._cache[source.key] = compiled
        while (
            len(self._cache) > _CACHED_GRAMMARS
            or sum(each.memory_bytes for each in self._cache.values()) > _CACHED_BYTES
        ):
            self._cache.popitem(last=False)
        return compiled

    async def _fork_root(self) -> GrammarProcess:
        """A killed root is replaced. While it is still dying, it looks like a full host."""
        for _ in range(3):
            root = None
            try:
                root = self._root or await self._start_root()
                return await root.fork()
            except ProcessLost:
                cause = ""
                if self._root is root:
                    self._root = None
                    self._cache.clear()
            except CannotStart as error:
                cause = str(error)
                if root is None:
                    break
        raise _no_process(cause)

    async def _start_root(self) -> RootProcess:
        """All who come meanwhile share the start, and none of them can cancel it."""

        async def start() -> RootProcess:
            try:
                self._root = await RootProcess.start(self._load_vocabulary)
                return self._root
            finally:
                self._starting = None

        if self._starting is None:
            self._starting = asyncio.create_task(start())
            # If they have all left, a failure is for the next one to find again.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._starting)


@asynccontextmanager
async def _turn(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    try:
        await asyncio.wait_for(slots.acquire(), limits.GRAMMAR_SECONDS)
    except TimeoutError:
        raise overloaded("too many grammars are being compiled") from None
    try:
        yield
    finally:
        slots.release()


def _no_process(cause: str) -> Exception:
    message = f"no process could be started for the grammar: {cause or 'it was killed'}"
    logger.warning("%s", message[0].upper() + message[1:])
    return overloaded(message)


def load_compiler(
    tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]
) -> GrammarCompiler | None:
    """None if the model can have no structured output. It holds up all threads for a moment."""
    try:
        if not eos_ids:
            raise ValueError("it has no end-of-sequence token")
        return GrammarCompiler(tokenizer, vocab_size, eos_ids)
    except ValueError as error:
        logger.warning("This model can give no structured output: %s", error)
        return None

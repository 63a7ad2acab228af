"""Compiles grammars for one vocabulary, away from the event loop."""

import asyncio
import logging
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from orchestrator.gateway import limits
from orchestrator.gateway.grammars.guide import GrammarGuide, explain
from orchestrator.gateway.refusals import invalid, overloaded
from orchestrator.gateway.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# llguidance recurses along a schema's references, and overflowing the stack would end the process.
# The largest schema needs less than half of this. It is only address space until it is used.
_STACK_BYTES = 256 << 20
_THREADS = 4
_CACHED_GRAMMARS = 32
# Text that must come next would be tokenized for the model, even into tokens that it may not use.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        # llguidance takes any added token in angle brackets for a special one.
        self.markers = {
            text: token
            for text, token in tokenizer.added_ids.items()
            if vocabulary.is_special_token(token) and token not in vocabulary.eos_tokens
        }
        # Apart, so that no stream's mask waits for somebody else's grammar.
        self._compiling, self._masking = _deep_threads("grammars"), _deep_threads("masks")
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    async def guide(self, grammar: str, salt: str, output: Sequence[int] = ()) -> GrammarGuide:
        """Starts after the `output` so far. Like prefixes, grammars are cached within a salt."""

        def start() -> GrammarGuide:
            template, mask = self._compiled(grammar, salt)
            matcher = template.deep_copy()
            if output:
                if not matcher.consume_tokens(list(output)):
                    raise invalid("cannot resume: these tokens do not follow the grammar")
                mask = matcher.compute_bitmask()
            guide = GrammarGuide(matcher, mask, self._masking)
            guide.error = explain(matcher)
            return guide

        work = self._compiling.submit(start)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(work), limits.GRAMMAR_SECONDS)
        except TimeoutError:
            if work.cancelled():
                raise overloaded("too many grammars are being compiled") from None
            raise invalid(
                f"the grammar was not compiled within the limit of {limits.GRAMMAR_SECONDS} s"
            ) from None

    def _compile(self, grammar: str, salt: str) -> tuple[LLMatcher, bytes]:
        matcher = LLMatcher(self._vocabulary, _PREAMBLE + grammar, log_level=0, limits=_LIMITS)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise invalid(f"the schema, regex or tools cannot be enforced: {explain(matcher)}")
        return matcher, mask


def load_compiler(
    tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]
) -> GrammarCompiler | None:
    """None if the model can have no structured output. It holds up all threads for a moment."""
    try:
        if not eos_ids:
            raise ValueError("it has no end-of-sequence token")
        size = max(vocab_size, tokenizer.size)
        vocabulary = LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=sorted(eos_ids))
    except ValueError as error:
        logger.warning("This model can give no structured output: %s", error)
        return None
    return GrammarCompiler(tokenizer, vocabulary)


def _deep_threads(name: str) -> ThreadPoolExecutor:
    """The stack size is a global setting, so all the threads are made now."""
    pool, all_started = ThreadPoolExecutor(_THREADS, name), threading.Barrier(_THREADS + 1)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        for _ in range(_THREADS):
            pool.submit(all_started.wait, limits.GRAMMAR_SECONDS)
        all_started.wait(limits.GRAMMAR_SECONDS)
    finally:
        threading.stack_size(usual)
    return pool

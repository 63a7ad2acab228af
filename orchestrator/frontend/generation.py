"""The path that every request takes to the engine and back, whichever caller brought it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Protocol

from orchestrator import limits
from orchestrator.engine.router import EngineStopped, QueueFull, Router
from orchestrator.frontend.lora_registry import AdapterRegistry
from orchestrator.frontend.output_processor import OutputProcessor, TextOptions
from orchestrator.frontend.stats import RequestStats
from orchestrator.frontend.validation import CheckedOptions, RequestRules
from orchestrator.limits import invalid, overloaded, unavailable, unsupported
from orchestrator.metrics import Metrics
from orchestrator.offloading import offload
from orchestrator.scheduling.request import Request
from orchestrator.text.grammars.compiler import GrammarCompiler, GrammarSource
from orchestrator.text.grammars.guide import RequestGrammar
from orchestrator.text.processor import TextProcessor
from orchestrator.text.tokenizer import PIECE
from orchestrator.text.tools.formats import opens_thought
from orchestrator.text.tools.toolbox import Tool, Toolbox, open_toolbox, read_tools
from sliceway import SlicewayError
from sliceway.v1 import inference_pb2 as pb
from workers.loading.adapters import Adapter

logger = logging.getLogger(__name__)


Pieces = AsyncGenerator[pb.GenerateStreamResponse, None]

_PROMPT_TAIL = 256  # Tokens at the end of a prompt that are searched for an open thought.


class Generator:
    """Its methods raise `SlicewayError`. Whatever may take long is done off the event loop."""

    def __init__(
        self,
        router: Router,
        processor: TextProcessor | None,
        rules: RequestRules,
        adapters: AdapterRegistry,
        metrics: Metrics,
    ) -> None:
        self.router = router
        self.processor = processor
        self.rules = rules
        self.adapters = adapters
        self.metrics = metrics

    async def generate(
        self, asked: pb.GenerateStreamRequest, request_id: str, streamed: bool = True
    ) -> Pieces:
        """For a request with one choice. See `ParentRequest.generate`."""
        adapter = self.adapters.find(asked.options.lora) if asked.options.lora else None
        resume = asked.resume if asked.HasField("resume") else None
        if resume is not None:
            self.rules.check_resume(asked, adapter)
        async with (
            self.open(asked.options, adapter, streamed) as parent,
            aclosing(parent.generate(asked.prompt, request_id, resume=resume)) as pieces,
        ):
            async for piece in pieces:
                yield piece

    @asynccontextmanager
    async def open(
        self, options: pb.GenerationOptions, adapter: Adapter | None, streamed: bool
    ) -> AsyncIterator["ParentRequest"]:
        """For a request with any number of choices, which must all end within the block."""
        toolbox = None
        if options.tools or options.HasField("tool_choice"):
            form = self.need_processor("tools").template.call_format
            toolbox = await offload(options.ByteSize(), open_toolbox, options, form)
        parent = ParentRequest(self, self.rules.check_options(options), toolbox, adapter, streamed)
        try:
            yield parent
        finally:
            parent.close()

    async def tokenize(self, asked: pb.TokenizeRequest) -> list[int]:
        special = asked.add_special_tokens or not asked.HasField("add_special_tokens")
        tools = await offload(asked.ByteSize(), read_tools, asked.tools) if asked.tools else []
        return await self.encode(asked.prompt, tools, special)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self.need_processor("text").tokenizer
        tokenizer.check_count(len(token_ids))
        self.rules.check_ids("token_ids", token_ids)
        return await offload(len(token_ids), tokenizer.decode, list(token_ids), skip_special_tokens)

    async def encode(
        self,
        prompt: pb.Prompt,
        tools: Sequence[Tool] = (),
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
    ) -> list[int]:
        """A prompt's token ids. A long text is given up as soon as it passes `max_tokens`."""
        match prompt.WhichOneof("kind"):
            case "token_ids":
                self.rules.check_length(len(prompt.token_ids.ids))
                return list(prompt.token_ids.ids)
            case "text":
                processor, text = self.need_processor("text"), prompt.text
            case "chat":
                processor = self.need_processor("chat")
                text = await offload(
                    prompt.ByteSize(), processor.template.render, prompt.chat, tools
                )
                add_special_tokens = False  # The template writes its own.
            case _:
                raise invalid("the prompt is empty; give text, token_ids or chat")
        if len(text) <= PIECE:
            return await offload(len(text), processor.tokenizer.encode, text, add_special_tokens)
        # A piece at a time, so that long texts take turns, and work ends when the client leaves.
        pieces = processor.tokenizer.encode_in_pieces(text, add_special_tokens, max_tokens)
        ids: list[int] = []
        while (piece := await offload(len(text), next, pieces, None)) is not None:
            ids += piece
        return ids

    def need_processor(self, what: str) -> TextProcessor:
        if self.processor is None:
            raise unsupported(f"this model has no tokenizer, so it takes token ids but no {what}")
        return self.processor


class ParentRequest:
    """What a client sent. Its choices share its options, its grammar and its limits."""

    def __init__(
        self,
        generator: Generator,
        options: CheckedOptions,
        toolbox: Toolbox | None,
        adapter: Adapter | None,
        streamed: bool,
    ) -> None:
        self._generator = generator
        self._options = options
        self._toolbox = toolbox
        self._adapter = adapter
        logprobs = options.sampling.logprobs
        self._held_per_token = 0 if streamed or logprobs is None else 1 + logprobs
        self._text: TextOptions | None = None  # Set with the first choice, as is the grammar.
        self._grammar: RequestGrammar | None = None
        self._prompt_tokens = 0
        self._held_logprobs = 0

    def close(self) -> None:
        if self._grammar is not None:
            self._grammar.close()

    async def generate(
        self,
        prompt: pb.Prompt,
        request_id: str,
        seed: int | None = None,
        resume: pb.Resume | None = None,
    ) -> Pieces:
        """One choice: first its acceptance, then its output. Closing it cancels the work.

        `seed` replaces that of the options. The next choice may begin once this one is accepted.
        """
        router, stats = self._generator.router, RequestStats(self._generator.metrics, request_id)
        request, streamer, output = await self._prepare(prompt, seed, resume)

        def piece(output: pb.Output) -> pb.GenerateStreamResponse:
            if output.finish_reason:
                stats.close(output.finish_reason)
            return pb.GenerateStreamResponse(output=output, cached_tokens=streamer.cached_tokens)

        if output.finish_reason:
            yield self._acceptance(request)
            yield piece(output)
            return
        try:
            with router.submit(request) as stream:
                yield self._acceptance(request)
                if output.text:
                    yield piece(output)
                while not output.finish_reason:
                    updates = await router.take(stream)
                    if streamer.owes_scores:
                        output = await offload(32 * request.prompt_len, streamer.push, updates)
                    else:
                        output = streamer.push(updates)
                    stats.note(updates, len(output.token_ids))
                    if self._held_per_token:
                        self._hold_logprobs(self._held_per_token * len(output.token_ids))
                    if output.finish_reason:
                        router.withdraw(stream)
                    # Within the block, so that a server which is draining waits until it is sent.
                    yield piece(output)
        except EngineStopped as error:
            raise unavailable(str(error)) from None
        except QueueFull as error:
            raise overloaded(str(error)) from None
        except (asyncio.CancelledError, GeneratorExit):
            stats.close(None)
            raise

    def _acceptance(self, request: Request) -> pb.GenerateStreamResponse:
        accepted = pb.Accepted(
            prompt=pb.TokenIds(ids=request.token_ids[: request.prompt_len]),
            seed=request.sampling.seed,
            model=self._generator.rules.identity(self._adapter),
            max_tokens=request.max_tokens,
        )
        return pb.GenerateStreamResponse(accepted=accepted)

    async def _prepare(
        self, prompt: pb.Prompt, seed: int | None, resume: pb.Resume | None
    ) -> tuple[Request, OutputProcessor, pb.Output]:
        """The last is what a client that resumes is still owed for the tokens that it has."""
        rules = self._generator.rules
        ids = await self._encode(prompt)
        request = rules.make_request(ids, self._options, seed, self._adapter)
        if resume is not None and resume.token_ids:
            request.prompt_logprobs = None  # They came with the first token.
        self._count(request)
        is_first = self._text is None
        self._text = self._text or await self._text_options(ids)
        streamer, output = OutputProcessor(request, self._text), pb.Output()
        if resume is not None:
            output = await offload(32 * len(resume.token_ids), streamer.replay, resume)
        if is_first and not output.finish_reason:
            self._grammar = await self._open_grammar(self._text.toolbox)
        if self._grammar is not None:
            request.guide = await self._grammar.guide(resume.token_ids if resume else ())
        return request, streamer, output

    async def _encode(self, prompt: pb.Prompt) -> list[int]:
        if prompt.HasField("text") and not prompt.text:
            return []  # It would otherwise pass as a lone BOS.
        tools = self._toolbox.described if self._toolbox else ()
        context = self._generator.rules.max_model_len
        return await self._generator.encode(prompt, tools, max_tokens=context)

    def _count(self, request: Request) -> None:
        self._prompt_tokens += request.prompt_len
        limits.check(
            "the number of prompt tokens times n", self._prompt_tokens, limits.PROMPT_TOKENS
        )
        if request.prompt_logprobs is not None:
            self._hold_logprobs(request.prompt_len * (1 + request.prompt_logprobs))

    def _hold_logprobs(self, count: int) -> None:
        """Counts log-probabilities that are kept in memory until a reply is whole."""
        self._held_logprobs += count
        if self._held_logprobs > limits.HELD_LOGPROBS:
            raise invalid(
                f"the reply would have over {limits.HELD_LOGPROBS} log-probabilities, which is the "
                "limit; ask for fewer with each token, split the request, or stream the output"
            )

    async def _text_options(self, prompt: Sequence[int]) -> TextOptions:
        given, toolbox, processor = self._options.given, self._toolbox, self._generator.processor
        if given.stop:
            processor = self._generator.need_processor("stop strings")
        tokenizer = processor.tokenizer if processor else None
        if toolbox and tokenizer and opens_thought(tokenizer.decode(prompt[-_PROMPT_TAIL:])):
            toolbox = replace(toolbox, thinking=True)
        if (size := sum(map(len, given.stop))) > 256:
            return await offload(size, TextOptions, tokenizer, given, toolbox)
        return TextOptions(tokenizer, given, toolbox)

    async def _open_grammar(self, toolbox: Toolbox | None) -> RequestGrammar | None:
        """None if any output will do."""
        given = self._options.given
        if not given.HasField("structure") and (toolbox is None or toolbox.is_free):
            return None
        compiler = self._generator.need_processor("structured output").grammars
        if compiler is None:
            raise unsupported("this model's tokenizer does not allow structured output")
        if given.ignore_eos or given.min_tokens:
            raise invalid(
                "ignore_eos and min_tokens cannot go with structured output or enforced tool "
                "calls, which end when they are complete"
            )
        try:
            return await _compile(compiler, given, toolbox)
        except SlicewayError as error:
            # Only a strict tool is refused for its schema.
            if error.retry_after or toolbox is None or (looser := toolbox.loosened()) == toolbox:
                raise
        grammar = await _compile(compiler, given, looser)
        logger.warning("A request's tools are too large to enforce; only strict ones keep a schema")
        return grammar


async def _compile(
    compiler: GrammarCompiler, options: pb.GenerationOptions, toolbox: Toolbox | None
) -> RequestGrammar:
    source = await offload(options.ByteSize(), GrammarSource, options, toolbox)
    return RequestGrammar(compiler, source, (await compiler.compile(source)).first_mask)


class Backend(Protocol):
    model_name: str
    metrics: Metrics

    @property
    def healthy(self) -> bool: ...

    @property
    def detail(self) -> str:
        """What is amiss, if anything."""

    def generator(self) -> Generator:
        """Raises `SlicewayError` unless the server is ready."""

    async def status(self) -> pb.GetStatusResponse: ...

    def profile(self, seconds: float) -> AsyncGenerator[pb.ProfileResponse, None]: ...

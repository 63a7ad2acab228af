"""The one path that every request takes, whichever protocol brought it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from orchestrator.adapter_registry import AdapterRegistry
from orchestrator.engine import Engine, EngineStopped, QueueFull
from orchestrator.gateway.grammars.guide import GrammarGuide
from orchestrator.gateway.grammars.lark import write_grammar
from orchestrator.gateway.language import Language
from orchestrator.gateway.refusals import invalid, overloaded, unavailable, unsupported
from orchestrator.gateway.request_log import Account
from orchestrator.gateway.streamer import OutputStreamer
from orchestrator.gateway.tools.toolbox import Tool, Toolbox, open_toolbox, read_tools
from orchestrator.gateway.validation import RequestRules
from orchestrator.metrics import Metrics
from orchestrator.scheduling.request import Request
from sliceway import SlicewayError
from sliceway.v1 import inference_pb2 as pb
from workers.loading.adapters import Adapter

Pieces = AsyncGenerator[pb.GenerateStreamResponse, None]


class Generator:
    """Its methods raise `SlicewayError`. Whatever may take long is done off the event loop."""

    def __init__(
        self,
        engine: Engine,
        language: Language | None,
        rules: RequestRules,
        adapters: AdapterRegistry,
        metrics: Metrics,
    ) -> None:
        self._engine, self._metrics = engine, metrics
        self.language, self.rules, self.adapters = language, rules, adapters

    async def generate(
        self, asked: pb.GenerateStreamRequest, request_id: str, adapter: Adapter | None = None
    ) -> Pieces:
        """First the acceptance, then the output. Closing the generator cancels the work.

        `adapter` is from a caller that has looked it up once for several generations.
        """
        account = Account(self._metrics, request_id)
        if asked.options.lora:
            adapter = self.adapters.find(asked.options.lora)
        request, streamer, output = await self._prepare(asked, adapter)
        accepted = pb.GenerateStreamResponse(
            accepted=pb.Accepted(
                prompt=pb.TokenIds(ids=request.token_ids[: request.prompt_len]),
                seed=request.sampling.seed,
                model=self.rules.identity(adapter),
                max_tokens=request.max_tokens,
            )
        )

        def piece(output: pb.Output) -> pb.GenerateStreamResponse:
            if output.finish_reason:
                account.close(output.finish_reason)
            return pb.GenerateStreamResponse(output=output, cached_tokens=streamer.cached_tokens)

        if output.finish_reason:
            yield accepted
            yield piece(output)
            return
        try:
            with self._engine.submit(request) as ticket:
                yield accepted
                if output.text:
                    yield piece(output)
                while not output.finish_reason:
                    updates = await self._engine.take(ticket)
                    if streamer.owes_scores:
                        output = await asyncio.to_thread(streamer.push, updates)
                    else:
                        output = streamer.push(updates)
                    account.note(updates, len(output.token_ids))
                    if output.finish_reason:
                        self._engine.withdraw(ticket)
                    # Within the block, so that a server which is draining waits until it is sent.
                    yield piece(output)
        except EngineStopped as error:
            raise unavailable(str(error)) from None
        except QueueFull as error:
            raise overloaded(str(error)) from None
        except (asyncio.CancelledError, GeneratorExit):
            account.close(None)
            raise

    async def tokenize(self, asked: pb.TokenizeRequest) -> list[int]:
        special = asked.add_special_tokens or not asked.HasField("add_special_tokens")
        tools = await asyncio.to_thread(read_tools, asked.tools) if asked.tools else []
        return await self._encode(asked.prompt, tools, special)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self._need_language("text").tokenizer
        tokenizer.check_count(len(token_ids))
        self.rules.check_ids("token_ids", token_ids)
        return await asyncio.to_thread(tokenizer.decode, list(token_ids), skip_special_tokens)

    async def _prepare(
        self, asked: pb.GenerateStreamRequest, adapter: Adapter | None
    ) -> tuple[Request, OutputStreamer, pb.Output]:
        """The last is what a client that resumes is still owed for the tokens that it has."""
        prompt, options = asked.prompt, asked.options
        if asked.HasField("resume"):
            self.rules.check_resume(asked, adapter)
        toolbox = None
        if options.tools or options.HasField("tool_choice"):
            form = self._need_language("tools").template.call_format
            toolbox = await asyncio.to_thread(open_toolbox, options, form)
        # Empty text would otherwise pass as a lone BOS.
        empty = prompt.HasField("text") and not prompt.text
        ids = [] if empty else await self._encode(prompt, toolbox.described if toolbox else ())
        request = self.rules.make_request(ids, options, adapter)
        if asked.resume.token_ids:
            request.prompt_logprobs = None  # They came with the first token.
        language = self._need_language("stop strings") if options.stop else self.language
        streamer = OutputStreamer(
            request, language.tokenizer if language else None, options, toolbox
        )

        output = pb.Output()
        if asked.HasField("resume"):
            output = await asyncio.to_thread(streamer.replay, asked.resume)
        if (toolbox or options.HasField("structure")) and not output.finish_reason:
            request.guide = await self._guide(asked, toolbox)
        return request, streamer, output

    async def _encode(
        self, prompt: pb.Prompt, tools: Sequence[Tool], add_special_tokens: bool = True
    ) -> list[int]:
        match prompt.WhichOneof("kind"):
            case "token_ids":
                self.rules.check_length(len(prompt.token_ids.ids))
                return list(prompt.token_ids.ids)
            case "text":
                encode = self._need_language("text").tokenizer.encode
                return await asyncio.to_thread(encode, prompt.text, add_special_tokens)
            case "chat":
                language = self._need_language("chat")
                text = await asyncio.to_thread(language.template.render, prompt.chat, tools)
                # The template writes its own special tokens.
                return await asyncio.to_thread(language.tokenizer.encode, text, False)
        raise invalid("the prompt is empty; give text, token_ids or chat")

    async def _guide(
        self, asked: pb.GenerateStreamRequest, toolbox: Toolbox | None
    ) -> GrammarGuide | None:
        options, compiler = asked.options, self._need_language("structured output").grammars
        markers = compiler.markers if compiler else {}
        grammar = await asyncio.to_thread(write_grammar, options, toolbox, markers)
        if grammar is None:
            return None
        if compiler is None:
            raise unsupported("this model's tokenizer does not allow structured output")
        if options.ignore_eos or options.min_tokens:
            raise invalid(
                "ignore_eos and min_tokens cannot go with structured output or enforced tool "
                "calls, which end when they are complete"
            )
        try:
            return await compiler.guide(grammar, options.cache_salt, asked.resume.token_ids)
        except SlicewayError as error:
            # Only a strict tool is refused for a schema that cannot be enforced.
            if error.retry_after or toolbox is None or (looser := toolbox.loosened()) == toolbox:
                raise
        return await self._guide(asked, looser)

    def _need_language(self, what: str) -> Language:
        if self.language is None:
            raise unsupported(f"this model has no tokenizer, so it takes token ids but no {what}")
        return self.language

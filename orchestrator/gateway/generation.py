"""The one path that every request takes, whichever protocol brought it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from orchestrator.engine import Engine, EngineStopped, QueueFull
from orchestrator.gateway.refusals import invalid, overloaded, unavailable, unsupported
from orchestrator.gateway.streamer import OutputStreamer
from orchestrator.gateway.tokenizer import Tokenizer
from orchestrator.gateway.validation import RequestRules
from sliceway.v1 import inference_pb2 as pb


class Generator:
    """Its methods raise `SlicewayError`. Long texts are handled off the event loop."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, rules: RequestRules) -> None:
        self._engine, self._tokenizer, self._rules = engine, tokenizer, rules

    async def generate(
        self, asked: pb.GenerateStreamRequest
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        """Closing the generator cancels the work."""
        prompt, options = asked.prompt, asked.options
        if asked.HasField("resume"):
            self._rules.check_resume(asked)
        # Empty text would otherwise pass as a lone BOS.
        ids = [] if prompt.HasField("text") and not prompt.text else await self.tokenize(prompt)
        request = self._rules.make_request(ids, options)
        tokenizer = self._need_tokenizer("stop strings") if options.stop else self._tokenizer
        streamer = OutputStreamer(request, tokenizer, list(options.stop))

        def piece(output: pb.Output) -> pb.GenerateStreamResponse:
            return pb.GenerateStreamResponse(output=output, cached_tokens=streamer.cached_tokens)

        output = pb.Output()
        if asked.HasField("resume"):
            output = await asyncio.to_thread(streamer.replay, asked.resume)
        accepted = pb.GenerateStreamResponse(
            accepted=pb.Accepted(
                prompt=pb.TokenIds(ids=ids),
                seed=request.sampling.seed,
                model=self._rules.model,
                max_tokens=request.max_tokens,
            )
        )
        if output.finish_reason:
            yield accepted
            yield piece(output)
            return
        try:
            with self._engine.submit(request) as ticket:
                yield accepted
                if output.text:
                    yield piece(output)
                while not (output := streamer.push(await self._engine.take(ticket))).finish_reason:
                    yield piece(output)
                # Within the block, so that a server which is draining waits until this is sent.
                self._engine.withdraw(ticket)
                yield piece(output)
        except EngineStopped as error:
            raise unavailable(str(error)) from None
        except QueueFull as error:
            raise overloaded(str(error)) from None

    async def tokenize(self, prompt: pb.Prompt, add_special_tokens: bool = True) -> list[int]:
        match prompt.WhichOneof("kind"):
            case "token_ids":
                return list(prompt.token_ids.ids)
            case "text":
                encode = self._need_tokenizer("text").encode
                return await asyncio.to_thread(encode, prompt.text, add_special_tokens)
            case "chat":
                messages = [{"role": m.role, "content": m.content} for m in prompt.chat.messages]
                if not messages:
                    raise invalid("the chat is empty; give at least one message")
                if not all(message["role"] for message in messages):
                    raise invalid("every message needs a role, such as user or assistant")
                return await asyncio.to_thread(self._need_tokenizer("chat").encode_chat, messages)
        raise invalid("the prompt is empty; give text, token_ids or chat")

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        self._rules.check_ids("token_ids", token_ids)
        decode = self._need_tokenizer("text").decode
        return await asyncio.to_thread(decode, list(token_ids), skip_special_tokens)

    def _need_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise unsupported(f"this model has no tokenizer, so it takes token ids but no {what}")
        return self._tokenizer

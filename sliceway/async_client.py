"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self, Unpack

import grpc

from sliceway import connection, requests
from sliceway.connection import GENERATE_TIMEOUT_S, QUICK_TIMEOUT_S
from sliceway.errors import SlicewayError, translated
from sliceway.requests import Messages, Options, Prompt
from sliceway.results import Chunk, Result, read_chunk, read_result
from sliceway.status import Status, read_status
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from sliceway.v1.inference_pb2_grpc import InferenceServiceAsyncStub


class AsyncClient:
    """`Client`, with coroutines. It belongs to the event loop that first uses it."""

    def __init__(self, address: str = connection.DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel: grpc.aio.Channel | None = None

    @cached_property
    def _stub(self) -> "InferenceServiceAsyncStub":
        # A channel binds to the running loop, and there may be none yet in `__init__`.
        self._channel = grpc.aio.insecure_channel(
            self.address, connection.channel_options(self.address)
        )
        return InferenceServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are still open."""
        if self._channel is not None:
            await self._channel.close()

    async def wait_ready(self, timeout: float = 300) -> Status:
        """Waits for the server to listen and to finish starting."""
        wait = connection.ReadyWait(self.address, timeout)
        while True:
            answer: Status | SlicewayError
            try:
                answer = await self.status(timeout=wait.call_timeout())
                if answer.state == "ready":
                    return answer
            except SlicewayError as error:
                answer = error
            wait.not_yet(answer)
            await asyncio.sleep(connection.POLL_S)

    async def status(self, *, timeout: float = QUICK_TIMEOUT_S) -> Status:
        with translated():
            return read_status(await self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout))

    async def generate(
        self, prompt: Prompt, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> Result:
        """Continues text or token ids, or answers chat messages."""
        return await self._generate(requests.prompt_message(prompt), options, timeout)

    async def chat(
        self, messages: Messages, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> Result:
        """The assistant's next message. To stream it, give the messages to `stream`."""
        return await self._generate(requests.chat_message(messages), options, timeout)

    async def stream(
        self, prompt: Prompt, *, timeout: float = GENERATE_TIMEOUT_S, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, in chunks. Closing or dropping the iterator cancels the work."""
        request = pb.GenerateStreamRequest(
            prompt=requests.prompt_message(prompt), options=requests.options_message(options)
        )
        call = self._stub.GenerateStream(request, timeout=timeout)
        try:
            with translated():
                async for reply in call:
                    yield read_chunk(reply.output)
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, timeout: float = QUICK_TIMEOUT_S
    ) -> list[int]:
        """The ids that `generate` would start from."""
        request = pb.TokenizeRequest(
            prompt=requests.prompt_message(prompt), add_special_tokens=add_special_tokens
        )
        with translated():
            return list((await self._stub.Tokenize(request, timeout=timeout)).token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float = QUICK_TIMEOUT_S,
    ) -> str:
        request = requests.detokenize_message(token_ids, skip_special_tokens)
        with translated():
            return (await self._stub.Detokenize(request, timeout=timeout)).text

    async def _generate(self, prompt: pb.Prompt, options: Options, timeout: float) -> Result:
        request = pb.GenerateRequest(prompt=prompt, options=requests.options_message(options))
        with translated():
            return read_result((await self._stub.Generate(request, timeout=timeout)).output)

"""The gRPC methods: a thin layer over the request path."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Protocol

from grpc.aio import ServicerContext

from orchestrator.gateway.generation import Generator
from sliceway import SlicewayError
from sliceway.errors import RETRY_HINT
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceServicer

MAX_DETAILS = 1000  # Characters. Details travel in a header, whose size clients limit.


class Backend(Protocol):
    @property
    def healthy(self) -> bool: ...

    @property
    def detail(self) -> str:
        """What is amiss, if anything."""

    def generator(self) -> Generator:
        """Raises `SlicewayError` unless the server is ready."""

    async def status(self) -> pb.GetStatusResponse: ...


class InferenceService(InferenceServiceServicer):
    """gRPC cancels a method's task on a deadline or a disconnect, which ends the request."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def Generate(
        self, request: pb.GenerateRequest, context: ServicerContext[Any, Any]
    ) -> pb.GenerateResponse:
        reply, texts = pb.GenerateResponse(), []
        asked = pb.GenerateStreamRequest(prompt=request.prompt, options=request.options)
        async with (
            self._generator(context) as generator,
            aclosing(generator.generate(asked)) as pieces,
        ):
            async for piece in pieces:
                reply.output.MergeFrom(piece.output)
                texts.append(piece.output.text)
        reply.output.text = "".join(texts)
        return reply

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateStreamRequest, context: ServicerContext[Any, Any]
    ) -> None:
        # Writing instead of yielding keeps this frame on the stack, so that a cancellation during a
        # write unwinds it at once and not when it is collected.
        async with (
            self._generator(context) as generator,
            aclosing(generator.generate(request)) as pieces,
        ):
            async for piece in pieces:
                await context.write(piece)

    async def Tokenize(
        self, request: pb.TokenizeRequest, context: ServicerContext[Any, Any]
    ) -> pb.TokenizeResponse:
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        async with self._generator(context) as generator:
            return pb.TokenizeResponse(token_ids=await generator.tokenize(request.prompt, special))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: ServicerContext[Any, Any]
    ) -> pb.DetokenizeResponse:
        async with self._generator(context) as generator:
            text = await generator.detokenize(request.token_ids, request.skip_special_tokens)
            return pb.DetokenizeResponse(text=text)

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: ServicerContext[Any, Any]
    ) -> pb.GetStatusResponse:
        return await self._backend.status()

    @asynccontextmanager
    async def _generator(self, context: ServicerContext[Any, Any]) -> AsyncIterator[Generator]:
        """Turns a refusal within the block into the call's status."""
        try:
            yield self._backend.generator()
        except SlicewayError as error:
            wait = error.retry_after
            trailer = () if wait is None else ((RETRY_HINT, str(round(1000 * wait))),)
            await context.abort(error.code, error.message[:MAX_DETAILS], trailer)

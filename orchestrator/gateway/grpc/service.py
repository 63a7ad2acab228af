"""The gRPC methods: a thin layer over the request path."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from grpc.aio import BaseError, ServicerContext

from orchestrator.frontend.generation import Backend
from orchestrator.frontend.stats import choose_request_id, note_failure
from sliceway.errors import RETRY_HINT
from sliceway.requests import REQUEST_ID
from sliceway.results import WholeOutput
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceServicer

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
MAX_DETAILS = 1000  # Bytes. Details travel in a header, whose size clients limit.

Context = ServicerContext[Any, Any]


class InferenceService(InferenceServiceServicer):
    """gRPC cancels a method's task on a deadline or a disconnect, which ends the request."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        whole = WholeOutput()
        asked = pb.GenerateStreamRequest(prompt=request.prompt, options=request.options)
        async with (
            self._call(context) as request_id,
            aclosing(self._backend.generator().generate(asked, request_id, False)) as pieces,
        ):
            async for piece in pieces:
                whole.add(piece.output)
        return pb.GenerateResponse(output=whole.joined())

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateStreamRequest, context: Context
    ) -> None:
        async with self._call(context) as request_id:
            await _write_all(self._backend.generator().generate(request, request_id), context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._call(context):
            return pb.TokenizeResponse(token_ids=await self._backend.generator().tokenize(request))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._call(context):
            generator = self._backend.generator()
            text = await generator.detokenize(request.token_ids, request.skip_special_tokens)
            return pb.DetokenizeResponse(text=text)

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return await self._backend.status()

    async def Profile(  # type: ignore[override]
        self, request: pb.ProfileRequest, context: Context
    ) -> None:
        async with self._call(context):
            await _write_all(self._backend.profile(request.seconds), context)

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, context: Context
    ) -> pb.LoadAdapterResponse:
        async with self._call(context):
            adapters = self._backend.generator().adapters
            await adapters.load(request.name, request.path, request.replace)
            return pb.LoadAdapterResponse(adapter=adapters.describe(request.name))

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        async with self._call(context):
            self._backend.generator().adapters.unload(request.name)
            return pb.UnloadAdapterResponse()

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[str]:
        """Gives the request's id, and turns a refusal within the block into the call's status."""
        request_id = choose_request_id(header(context.invocation_metadata(), REQUEST_ID))
        trailer: tuple[tuple[str, str], ...] = ((REQUEST_ID, request_id),)
        context.set_trailing_metadata(trailer)
        try:
            yield request_id
        except BaseError:
            raise  # The client has gone.
        except Exception as failure:
            error = note_failure(self._backend.metrics, request_id, failure)
            if error.retry_after is not None:
                trailer += ((RETRY_HINT, str(round(1000 * error.retry_after))),)
            details = error.message.encode(errors="replace")[:MAX_DETAILS].decode(errors="ignore")
            await context.abort(error.code, details, trailer)


def header(metadata: Any, name: str) -> str:
    return next((str(value) for key, value in metadata or () if key == name), "")


async def _write_all(pieces: AsyncGenerator[Any, None], context: Context) -> None:
    # Writing instead of yielding keeps this frame on the stack, so that a cancellation during a
    # write unwinds it at once and not when it is collected.
    async with aclosing(pieces):
        async for piece in pieces:
            await context.write(piece)

"""Sends the reply to a generating request, whole or as server-sent events."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from orchestrator import limits
from orchestrator.frontend.generation import Backend
from orchestrator.frontend.stats import note_failure
from orchestrator.gateway.http.endpoint import Endpoint, Json
from orchestrator.gateway.http.errors import BadRequest, error_body
from orchestrator.gateway.http.exchange import Exchange, open_exchange
from orchestrator.offloading import collected_afterwards
from orchestrator.tasks import background, first_of

_PING_S = 15  # So that no proxy gives up on a stream while it is queued or its pipeline recovers.
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class Generating:
    """An ASGI application. A client that disconnects cancels its work."""

    def __init__(self, backend: Backend, endpoint: Endpoint) -> None:
        self._backend, self._endpoint = backend, endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["request_id"]
        try:
            data = await _read_body(Request(scope, receive))
        except ClientDisconnect:
            return

        async def answer() -> None:
            async with open_exchange(self._backend, self._endpoint, data, request_id) as exchange:
                if not exchange.delivery.stream:
                    reply = JsonReply(await exchange.whole())
                else:
                    await self._stream(exchange, request_id, send)
                    reply = None
            if reply is None:
                await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
            else:
                await reply(scope, receive, send)

        # After the body, the only thing left to receive is the disconnection.
        with collected_afterwards(len(data)):
            await first_of(answer(), receive())

    async def _stream(self, exchange: Exchange, request_id: str, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def event(content: Json) -> None:
            await write(b"data: %s\n\n" % msgspec.json.encode(content))

        async def ping() -> None:
            while True:
                await asyncio.sleep(_PING_S)
                await write(b":\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        with background(ping()):
            try:
                await exchange.stream(event)
            except Exception as failure:
                await event(error_body(note_failure(self._backend.metrics, request_id, failure)))


async def _read_body(request: Request) -> bytes:
    too_large = BadRequest(f"the body is over the limit of {limits.MESSAGE_BYTES} bytes", None, 413)
    if int(request.headers.get("content-length", 0)) > limits.MESSAGE_BYTES:
        raise too_large
    parts, size = [], 0
    async for part in request.stream():
        parts.append(part)
        if (size := size + len(part)) > limits.MESSAGE_BYTES:
            raise too_large
    return b"".join(parts)

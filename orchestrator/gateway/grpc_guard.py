"""Stands before every gRPC method: checks the API key, and that the message is of its type."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health

from orchestrator.gateway.access import ApiKeys
from orchestrator.gateway.grpc_service import Context, header
from orchestrator.gateway.refusals import unauthenticated
from orchestrator.gateway.request_log import choose_request_id, note_failure
from orchestrator.metrics import Metrics
from sliceway.requests import REQUEST_ID

_OPEN = f"/{health.SERVICE_NAME}/"  # Probes have no key.


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys, metrics: Metrics) -> None:
        self._keys, self._metrics = keys, metrics

    async def intercept_service(
        self, continuation: Callable[..., Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        authorization = header(call.invocation_metadata, "authorization")
        if not (call.method.startswith(_OPEN) or self._keys.admit(authorization)):
            # As a streaming method, it answers without reading the message.
            return grpc.stream_stream_rpc_method_handler(self._refuse)
        handler = await continuation(call)
        return handler if handler is None or handler.request_streaming else _parsing(handler)

    async def _refuse(self, requests: object, context: Context) -> None:
        request_id = choose_request_id(header(context.invocation_metadata(), REQUEST_ID))
        error = note_failure(self._metrics, request_id, unauthenticated())
        await context.abort(error.code, error.message)


def _parsing(handler: Any) -> Any:
    """gRPC itself would blame the server for a message that it cannot parse."""
    method = handler.unary_stream if handler.response_streaming else handler.unary_unary

    async def parse_and_call(data: bytes, context: Context) -> Any:
        try:
            request = handler.request_deserializer(data)
        except (DecodeError, TypeError):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "the message is not one that this method takes"
            )
        return await method(request, context)

    if handler.response_streaming:
        return grpc.unary_stream_rpc_method_handler(
            parse_and_call, None, handler.response_serializer
        )
    return grpc.unary_unary_rpc_method_handler(parse_and_call, None, handler.response_serializer)

"""Stands before every gRPC method: checks the key, and the message's type and size."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health

from orchestrator.gateway import limits
from orchestrator.gateway.access import Access
from orchestrator.gateway.grpc_service import SERVICE_NAME, Context, header
from orchestrator.gateway.grpc_wire import check_size
from orchestrator.gateway.offloading import collected_afterwards, offload
from orchestrator.gateway.refusals import invalid, no_admins, unauthenticated
from orchestrator.gateway.request_log import choose_request_id, note_failure
from orchestrator.metrics import Metrics
from sliceway import SlicewayError
from sliceway.requests import REQUEST_ID

_OPEN = f"/{health.SERVICE_NAME}/"  # Probes have no key.
_UNCOUNTED_BYTES = 2 * limits.MESSAGE_FIELDS  # A message this small cannot have too many fields.
_FOR_ADMINS = (f"/{SERVICE_NAME}/LoadAdapter", f"/{SERVICE_NAME}/UnloadAdapter")


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access, metrics: Metrics) -> None:
        self._access, self._metrics = access, metrics

    async def intercept_service(
        self, continuation: Callable[..., Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        authorization = header(call.invocation_metadata, "authorization")
        if refusal := self._refusal(call.method, authorization):
            # As a streaming method, it answers without reading the message.
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, refusal))
        handler = await continuation(call)
        if handler is None or handler.request_streaming:
            return handler
        return self._parsing(handler)

    def _refusal(self, method: str, authorization: str) -> SlicewayError | None:
        keys, admin_keys = self._access.keys, self._access.admin_keys
        if method not in _FOR_ADMINS:
            return (
                None if method.startswith(_OPEN) or keys.admit(authorization) else unauthenticated()
            )
        if not admin_keys:
            return no_admins()
        return None if admin_keys.admit(authorization) else unauthenticated("admin")

    async def _refuse(self, refusal: SlicewayError, requests: object, context: Context) -> None:
        request_id = choose_request_id(header(context.invocation_metadata(), REQUEST_ID))
        error = note_failure(self._metrics, request_id, refusal)
        await context.abort(error.code, error.message)

    def _parsing(self, handler: Any) -> Any:
        """gRPC itself would blame the server for a message that it cannot parse."""
        method = handler.unary_stream if handler.response_streaming else handler.unary_unary
        parse = handler.request_deserializer

        async def parse_and_call(data: bytes, context: Context) -> Any:
            with collected_afterwards(len(data)):
                return await method(await read(data, context), context)

        async def read(data: bytes, context: Context) -> Any:
            try:
                if len(data) > _UNCOUNTED_BYTES:
                    await offload(len(data), check_size, data, parse(b"").DESCRIPTOR)
                return parse(data)
            except (DecodeError, TypeError):
                refusal = invalid("the message is not one that this method takes")
                await self._refuse(refusal, data, context)
            except SlicewayError as refusal:
                await self._refuse(refusal, data, context)

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(
                parse_and_call, None, handler.response_serializer
            )
        return grpc.unary_unary_rpc_method_handler(
            parse_and_call, None, handler.response_serializer
        )

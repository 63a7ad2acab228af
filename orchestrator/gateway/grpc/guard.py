"""The interceptor before every gRPC method. It checks the key, and the message's type and size."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health

from orchestrator import limits
from orchestrator.frontend.stats import choose_request_id, note_failure
from orchestrator.gateway.access import Access
from orchestrator.gateway.grpc.service import SERVICE_NAME, Context, header
from orchestrator.limits import invalid, no_admins, unauthenticated
from orchestrator.metrics import Metrics
from orchestrator.offloading import collected_afterwards, offload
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


_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_CONTINUING = bytes(range(0x80, 0x100))  # A number ends at its first byte that is none of these.


def check_size(data: bytes, kind: Descriptor) -> None:
    """Raises `SlicewayError` for too many fields or numbers, or `DecodeError`."""
    fields = numbers = 0
    messages = [(kind, 0, len(data))]
    while messages:
        kind, at, end = messages.pop()
        while at < end:
            if (fields := fields + 1) > limits.MESSAGE_FIELDS:
                raise invalid(f"the message has over {limits.MESSAGE_FIELDS} fields, the limit")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
            elif tag & 7 == _DELIMITED:
                length, start = _varint(data, at)
                at = start + length
                field = kind.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None
                if field is not None and field.message_type is not None:
                    messages.append((field.message_type, start, at))
                elif field is not None and field.cpp_type != FieldDescriptor.CPPTYPE_STRING:
                    numbers += len(data[start:at].translate(None, _CONTINUING))
                    limits.check("the number of values in the message", numbers, limits.BODY_ITEMS)
            else:
                raise DecodeError("the protocol has no groups")
        if at > end:
            raise DecodeError("a field runs past the end of its message")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number there, and where it ends."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number has no end")

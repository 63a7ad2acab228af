"""The gRPC port, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from orchestrator import limits
from orchestrator.frontend.generation import Backend
from orchestrator.gateway.access import Access, ApiKeys
from orchestrator.gateway.grpc.guard import Guard
from orchestrator.gateway.grpc.service import MAX_DETAILS, SERVICE_NAME, InferenceService, header
from orchestrator.gateway.ports import GRACE_S, listen
from sliceway.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from workers.errors import ServingError
from workers.runtime.links import join_address

_OPTIONS = (
    # By default a second server would share the port, and get half of the connections.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    # By default gRPC cancels calls once 1,000 wait for the event loop. Our own queue decides who
    # is refused, and tells them when to come back.
    ("grpc.server.max_pending_requests", 2**30),
    ("grpc.server.max_pending_requests_hard_limit", 2**30),
    ("grpc.server_max_unrequested_time_in_server", 600),
    # Notice clients that vanish without closing, and let clients do the same for us.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class Health(health.aio.HealthServicer):
    """The standard reply has no room for a cause, so that goes in the trailer, percent-encoded."""

    def __init__(self, backend: Backend, keys: ApiKeys) -> None:
        super().__init__()
        self._backend, self._keys = backend, keys

    async def refresh(self) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self.set(
                service, answers.SERVING if self._backend.healthy else answers.NOT_SERVING
            )

    async def Check(self, request: Any, context: Any) -> Any:
        trusted = self._keys.admit(header(context.invocation_metadata(), "authorization"))
        if trusted and (detail := self._backend.detail[:MAX_DETAILS]):
            context.set_trailing_metadata([("sliceway-detail", quote(detail, safe=" (),:;"))])
        return await super().Check(request, context)


class GrpcPort:
    def __init__(self, address: str, checks: Health) -> None:
        self.address = address
        self._checks = checks
        self._refreshing: set[asyncio.Task[None]] = set()

    def refresh_health(self) -> None:
        task = asyncio.create_task(self._checks.refresh())
        self._refreshing.add(task)
        task.add_done_callback(self._refreshing.discard)


@asynccontextmanager
async def open_grpc(
    host: str, port: int, access: Access, backend: Backend
) -> AsyncIterator[GrpcPort]:
    listen(host, port, "--grpc-port").close()  # gRPC does not say why it cannot bind.
    server = grpc.aio.server(options=_OPTIONS, interceptors=[Guard(access, backend.metrics)])
    checks = Health(backend, access.keys)
    add_InferenceServiceServicer_to_server(InferenceService(backend), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    address = join_address(host, port)
    try:
        if access.tls is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, access.tls.for_grpc)
    except RuntimeError as error:
        raise ServingError(f"cannot listen on {address}") from error
    await checks.refresh()
    await server.start()
    try:
        yield GrpcPort(join_address(host, port), checks)
    finally:
        await server.stop(GRACE_S)

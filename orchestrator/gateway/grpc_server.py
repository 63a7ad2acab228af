"""The gRPC port, with the standard health and reflection services."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from orchestrator.gateway.grpc_service import MAX_DETAILS, Backend, InferenceService
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from workers.errors import ServingError
from workers.runtime.links import join_address

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_GRACE_S = 2  # For the last replies to get out.
_OPTIONS = (
    # By default a second server would share the port, and get half of the connections.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 16 << 20),
    # Notice clients that vanish without closing, and let clients do the same for us.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class Health(health.aio.HealthServicer):
    """The standard reply has no room for a cause, so that goes in the trailer, percent-encoded."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    async def refresh(self) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self.set(
                service, answers.SERVING if self._backend.healthy else answers.NOT_SERVING
            )

    async def Check(self, request: Any, context: Any) -> Any:
        if detail := self._backend.detail[:MAX_DETAILS]:
            context.set_trailing_metadata([("sliceway-detail", quote(detail, safe=" (),:;"))])
        return await super().Check(request, context)


class Gateway:
    def __init__(self, address: str, checks: Health) -> None:
        self.address = address
        self._checks = checks
        self._refreshing: set[asyncio.Task[None]] = set()

    def refresh_health(self) -> None:
        task = asyncio.create_task(self._checks.refresh())
        self._refreshing.add(task)
        task.add_done_callback(self._refreshing.discard)


@asynccontextmanager
async def open_gateway(host: str, port: int, backend: Backend) -> AsyncIterator[Gateway]:
    """Listens at once, and answers NOT_SERVING until the backend is healthy."""
    host = host.strip("[]")
    _check_bindable(host, port)
    server, checks = grpc.aio.server(options=_OPTIONS), Health(backend)
    add_InferenceServiceServicer_to_server(InferenceService(backend), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise ServingError(f"cannot listen on {join_address(host, port)}") from error
    gateway = Gateway(join_address(host, port), checks)
    await checks.refresh()
    await server.start()
    try:
        yield gateway
    finally:
        await server.stop(_GRACE_S)


def _check_bindable(host: str, port: int) -> None:
    """gRPC does not say why it cannot bind."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ServingError(
                f"port {port} on {host} is already in use; choose another with --grpc-port"
            ) from error
        raise ServingError(f"cannot listen on {join_address(host, port)}: {error}") from error

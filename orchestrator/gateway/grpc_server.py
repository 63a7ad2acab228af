"""The gRPC port, with the standard health and reflection services."""

import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from orchestrator.gateway.grpc_service import Backend, InferenceService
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


class Gateway:
    def __init__(self, address: str, checks: health.aio.HealthServicer) -> None:
        self.address = address
        self._checks = checks

    async def set_serving(self, serving: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._checks.set(service, answers.SERVING if serving else answers.NOT_SERVING)


@asynccontextmanager
async def open_gateway(host: str, port: int, backend: Backend) -> AsyncIterator[Gateway]:
    """Listens at once, and answers NOT_SERVING until told otherwise."""
    host = host.strip("[]")
    _check_bindable(host, port)
    server, checks = grpc.aio.server(options=_OPTIONS), health.aio.HealthServicer()
    add_InferenceServiceServicer_to_server(InferenceService(backend), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise ServingError(f"cannot listen on {join_address(host, port)}") from error
    gateway = Gateway(join_address(host, port), checks)
    await gateway.set_serving(False)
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

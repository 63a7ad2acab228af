"""Opens both of the gateway's ports, under the same rules of access."""

import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from orchestrator.config.settings import Settings
from orchestrator.frontend.generation import Backend
from orchestrator.gateway.access import load_access
from orchestrator.gateway.grpc.server import open_grpc
from orchestrator.gateway.http.server import open_http
from sliceway.credentials import API_KEY_VARIABLE

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gateway:
    grpc_address: str
    http_url: str
    refresh_health: Callable[[], None]


@asynccontextmanager
async def open_gateway(settings: Settings, backend: Backend) -> AsyncIterator[Gateway]:
    """Listens at once, and reports itself unhealthy until the backend is healthy."""
    access = load_access(settings)
    host = settings.host.strip("[]")
    async with (
        open_grpc(host, settings.grpc_port, access, backend) as port,
        open_http(host, settings.http_port, access, backend) as url,
    ):
        if not (_is_loopback(host) or access.keys or (access.tls and access.tls.is_mutual)):
            logger.warning(
                "Listening on %s without an API key, so anyone who can reach this host can use "
                "the model. Set --api-key, --api-key-file or %s.",
                *(host, API_KEY_VARIABLE),
            )
        yield Gateway(port.address, url, port.refresh_health)


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)

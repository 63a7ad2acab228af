"""Opens both of the gateway's ports, under the same rules of access."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from orchestrator.config.settings import RANDOM_WEIGHTS, Settings
from orchestrator.frontend.generation import Backend
from orchestrator.gateway.access import load_access
from orchestrator.gateway.grpc.server import open_grpc
from orchestrator.gateway.http.server import open_http
from orchestrator.gateway.ports import is_loopback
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
    access, host = load_access(settings), settings.host.strip("[]")
    async with AsyncExitStack() as stack:
        port = await stack.enter_async_context(open_grpc(host, settings.grpc_port, access, backend))
        url = await stack.enter_async_context(open_http(host, settings.http_port, access, backend))
        if not is_loopback(host) and access.is_open:
            logger.warning(
                "Listening on %s without an API key, so anyone who can reach this host can use "
                "the model. Set --api-key, --api-key-file or %s.",
                *(host, API_KEY_VARIABLE),
            )
        if settings.random_weights:
            logger.warning(RANDOM_WEIGHTS)
        yield Gateway(port.address, url, port.refresh_health)

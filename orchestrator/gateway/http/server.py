"""Runs uvicorn on the controller's event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator import limits
from orchestrator.frontend.generation import Backend
from orchestrator.gateway.access import GRACE_S, Access, listen
from orchestrator.gateway.http.app import make_app
from orchestrator.tasks import start_vital
from workers.runtime.transport.links import join_address

# Longer than load balancers keep an idle connection, so that none is closed as it is being reused.
_KEEP_ALIVE_S = 620


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The controller has its own use for them.


class _BoundedProtocol(HttpToolsProtocol):
    """Limits the time that a request may take to arrive, and the size of its headers."""

    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # None while the body arrives.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._start_clock()
        in_head = self._head_bytes is not None
        super().data_received(data)
        if in_head and self._head_bytes is not None and self._deadline is not None:
            self._head_bytes += len(data)
            if self._head_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {limits.HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._stop_clock()
        super().on_message_complete()

    def _start_clock(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(limits.UPLOAD_SECONDS, self._give_up)

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _give_up(self) -> None:
        self._deadline = None
        answering = self.cycle and not (self.cycle.response_complete or self.cycle.more_body)
        if answering:  # Some clients send a stray line after their request.
            self._start_clock()
        else:
            self.transport.abort()


@asynccontextmanager
async def open_http(host: str, port: int, access: Access, backend: Backend) -> AsyncIterator[str]:
    """Serves HTTP during the block, and gives the URL."""
    tls = access.tls
    config = uvicorn.Config(
        make_app(backend, access.keys),
        http=_BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",  # What it has to say is of strangers' malformed requests.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=GRACE_S,
        ssl_context_factory=(lambda *_: tls.for_http) if tls else None,
    )
    with closing(listen(host, port, "--http-port")) as listener:
        server = _Server(config)
        port = listener.getsockname()[1]
        serving = start_vital(server.serve([listener]), "the HTTP server")
        try:
            yield f"{'https' if tls else 'http'}://{join_address(host, port)}"
        finally:
            server.should_exit = True
            await asyncio.wait([serving])

"""Runs a server in this process, and stops it cleanly on a signal."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace

from orchestrator.cli import absolute
from orchestrator.cli.terminal import ProgressDisplay, start_logging
from orchestrator.server import run_server
from orchestrator.settings import Settings

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve_until_stopped(model: str, settings: Settings) -> None:
    async def idle(address: str) -> None:
        await asyncio.Event().wait()

    _run(model, settings, idle)


def serve_for(task: Callable[[str], None], model: str, settings: Settings) -> None:
    """Serves just while `task(address)` runs."""
    settings = replace(settings, grpc_port=settings.grpc_port or 0)
    if stopped_by := _run(model, settings, lambda address: asyncio.to_thread(task, address)):
        sys.exit(128 + stopped_by)


def _run(model: str, settings: Settings, use: Callable[[str], Awaitable[None]]) -> int | None:
    """Returns the signal that stopped the server, if one did."""
    start_logging()
    # transformers imports torch if it can, which costs seconds and is of no use to a tokenizer.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if settings.compile_cache_dir is not None:
        folder = absolute(settings.compile_cache_dir)
        settings = replace(settings, compile_cache_dir=folder)
    received: list[int] = []

    async def main(display: ProgressDisplay) -> None:
        async def when_ready(address: str) -> None:
            display.close()
            await use(address)

        def stop(number: int) -> None:
            if received:
                os._exit(128 + number)  # Ray ends the workers of a controller that is gone.
            logger.info("Stopping on %s", signal.Signals(number).name)
            received.append(number)
            server.cancel()

        server = asyncio.create_task(run_server(model, settings, display.show, when_ready))
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([server])
        if not server.cancelled():
            server.result()

    with closing(ProgressDisplay()) as display:
        asyncio.run(main(display))
    return received[0] if received else None

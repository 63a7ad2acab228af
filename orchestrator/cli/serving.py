"""Runs a server in this process, and stops it cleanly on a signal."""

import asyncio
import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from orchestrator.cli import absolute
from orchestrator.cli.terminal import ProgressDisplay, start_logging
from orchestrator.gateway import request_log
from orchestrator.server import Ready, run_server
from orchestrator.settings import Settings
from sliceway import Client

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve_until_stopped(model: str, settings: Settings) -> None:
    _run(model, settings, None)


def serve_for(task: Callable[[Client], None], model: str, settings: Settings) -> None:
    """Serves just while `task` runs, and to nobody else."""
    key = secrets.token_hex(16)
    private = replace(
        settings,
        host="127.0.0.1",
        grpc_port=0,
        http_port=0,
        log_requests=False,
        api_key=(key,),
        api_key_file=None,
        ssl_certfile=None,
        ssl_keyfile=None,
        ssl_ca_certs=None,
    )

    def use(address: str) -> None:
        task(Client(address, resume_timeout=0, api_key=key))  # Once gone, it never comes back.

    if stopped_by := _run(model, private, use):
        sys.exit(128 + stopped_by)


def _run(model: str, settings: Settings, task: Callable[[str], None] | None) -> int | None:
    """Returns the signal that stopped the server, if one did."""
    start_logging()
    if not settings.log_requests:
        request_log.logger.setLevel(logging.WARNING)
    # transformers imports torch if it can, which costs seconds and is of no use to a tokenizer.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if settings.compile_cache_dir is not None:
        settings = replace(settings, compile_cache_dir=absolute(settings.compile_cache_dir))
    with closing(ProgressDisplay()) as display:
        return asyncio.run(_serve(model, settings, task, display))


async def _serve(
    model: str, settings: Settings, task: Callable[[str], None] | None, display: ProgressDisplay
) -> int | None:
    ready, drain = asyncio.Event(), asyncio.Event()
    received: list[int] = []

    async def use(server: Ready) -> None:
        display.close()
        ready.set()
        await (drain.wait() if task is None else asyncio.to_thread(task, server.grpc_address))

    def stop(number: int) -> None:
        """SIGTERM drains. Ctrl-C, or a second signal, does not. One more does not even clean up."""
        received.append(number)
        if number == signal.SIGTERM and task is None and ready.is_set() and len(received) == 1:
            logger.info("Draining on SIGTERM, for up to %g s", settings.drain_timeout)
            drain.set()
        elif not server.cancelling():
            logger.info("Stopping on %s", signal.Signals(number).name)
            server.cancel()
        else:
            os._exit(128 + number)  # Ray ends the workers of a controller that is gone.

    server = asyncio.create_task(run_server(model, settings, display.show, use))
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([server])
    if not server.cancelled():
        server.result()
    return received[0] if received else None

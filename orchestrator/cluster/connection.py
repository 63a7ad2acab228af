"""Joins a Ray cluster, or runs one of our own, and leaves nothing of ours behind."""

import asyncio
import contextlib
import logging
import os
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray

from orchestrator.cluster import quiet, ray_internals
from orchestrator.cluster.ray_processes import RayProcesses
from orchestrator.config.settings import Settings
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
_SHUTDOWN_TIMEOUT_S = 60
_OBJECT_STORE_BYTES = 100 << 20  # Near Ray's minimum. Nothing large travels through it.


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def cluster_address(settings: Settings) -> str | None:
    """The cluster to join, or None to embed one."""
    return settings.ray_address or ("auto" if in_ray_job() else None)


@contextlib.asynccontextmanager
async def ray_session(
    settings: Settings, on_loss: Callable[[str], None] = lambda cause: None
) -> AsyncIterator[None]:
    """Keeps this process connected to Ray for the block.

    If embedded Ray breaks, `on_loss` is called with the cause, on another thread. The block must
    then be left without calling Ray again. This process is ended if that takes too long.
    """
    ray_internals.check_ray()
    address = cluster_address(settings)
    entered: Future[None] = Future()
    entered.set_running_or_notify_cancel()
    over = threading.Event()

    def hold() -> None:
        try:
            with _joined(address) if address else _embedded(settings, on_loss):
                entered.set_result(None)
                over.wait()
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)

    # Embedded Ray dies with the thread that started it, so one thread does both ends. Off the main
    # thread, Ray leaves our signal handlers alone, and a call that never returns can be abandoned.
    thread = threading.Thread(target=hold, name="ray", daemon=True)
    thread.start()
    try:
        patience = settings.placement_timeout if address else settings.startup_timeout
        try:
            await asyncio.wait_for(asyncio.wrap_future(entered), patience)
        except TimeoutError:
            what = f"the Ray cluster at {address}" if address else "embedded Ray"
            raise ServingError(f"{what} did not answer in {patience:g} s") from None
        yield
    finally:
        over.set()
        if entered.done() or not address:  # A cluster that was never joined holds nothing of ours.
            await asyncio.to_thread(thread.join, _SHUTDOWN_TIMEOUT_S)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    if ray.is_initialized():  # The connection is the calling program's, and stays open.
        yield
        return
    if "://" in address:
        raise ServingError(
            f"--ray-address {address} is not the HOST:PORT of a Ray head. The controller has to "
            "run inside the cluster; to start it from outside, use `ray job submit`."
        )
    if address != "auto":
        _check_reachable(address)
    logger.info("Joining the Ray cluster at %s", address)
    with tempfile.TemporaryDirectory(prefix="sliceway-") as folder:
        try:
            _init(Path(folder), f"cannot join the Ray cluster at {address}", address=address)
            yield
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ServingError(f"--ray-address must be HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise ServingError(f"no Ray cluster answers at {address}: {error}") from error


@contextlib.contextmanager
def _embedded(settings: Settings, on_loss: Callable[[str], None]) -> Iterator[None]:
    logger.info("Starting embedded Ray")
    ray_internals.stay_on_loopback()
    with tempfile.TemporaryDirectory(prefix="sliceway-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        processes = stack.enter_context(contextlib.closing(RayProcesses(folder)))
        ray_internals.forget_token()
        stack.callback(ray_internals.forget_token)
        stack.callback(ray.shutdown)
        variables = quiet.SWITCHES | quiet.private_home(folder) | processes.variables
        with _environment(variables), ray_internals.bare_head():
            _init(
                folder,
                "cannot start embedded Ray",
                address="local",
                num_cpus=settings.num_hosts,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
            )
        with processes.watched(settings, on_loss):
            logger.info("Embedded Ray has started")
            yield


def _init(empty_folder: Path, failure: str, **options: Any) -> None:
    ray_internals.leave_signals_alone()
    # Ray puts our working directory first on every worker's import path, where a stray file could
    # take the place of a library.
    with contextlib.chdir(empty_folder):
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            raise ServingError(f"{failure}: {error}") from error


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

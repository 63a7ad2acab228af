"""Joins a Ray cluster, or runs one of our own, and leaves nothing of ours behind."""

import asyncio
import contextlib
import logging
import os
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from orchestrator.cluster import quiet
from orchestrator.settings import Settings
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
_SHUTDOWN_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 3
_OBJECT_STORE_BYTES = 100 << 20  # Near Ray's minimum. Nothing large travels through it.


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def cluster_address(settings: Settings) -> str | None:
    """The cluster to join, or None to embed one."""
    return settings.ray_address or ("auto" if in_ray_job() else None)


@contextlib.asynccontextmanager
async def ray_session(settings: Settings) -> AsyncIterator[None]:
    address = cluster_address(settings)
    entered: Future[None] = Future()
    entered.set_running_or_notify_cancel()
    over = threading.Event()

    def hold() -> None:
        try:
            with _joined(address) if address else _embedded(settings.num_hosts):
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
def _embedded(workers: int) -> Iterator[None]:
    logger.info("Starting embedded Ray")
    others = set(psutil.Process().children(recursive=True))
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its switch when it was imported.
    with tempfile.TemporaryDirectory(prefix="sliceway-") as folder:
        try:
            with _environment(quiet.SWITCHES | quiet.private_home(Path(folder))), _bare_head():
                _init(
                    Path(folder),
                    "cannot start embedded Ray",
                    address="local",
                    num_cpus=workers,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                )
            yield
        finally:
            ours = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            _end(ours)


@contextlib.contextmanager
def _bare_head() -> Iterator[None]:
    """Leaves out the autoscaler, the dashboard's server and the forwarding of logs.

    Nothing here uses these processes, and they cost seconds at the start and at the end. `ray.init`
    has no options for that.
    """
    unused = {"start_monitor", "start_api_server", "start_log_monitor"}
    starters = {name: method for name, method in vars(Node).items() if name in unused}
    for name in starters:
        setattr(Node, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, method in starters.items():
            setattr(Node, name, method)


def _init(empty_folder: Path, failure: str, **options: Any) -> None:
    # Ray would answer SIGTERM, which for us is an orderly stop, with a stack trace.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    # Ray puts our working directory first on every worker's import path, where any folder called
    # `workers` would take the place of our package.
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


def _end(processes: set[psutil.Process]) -> None:
    """Ray's agents and workers outlive its shutdown by a moment, or for good if they are frozen."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), _EXIT_TIMEOUT_S)

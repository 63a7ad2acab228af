"""Joins a Ray cluster, or runs and watches one of our own, and leaves nothing of ours behind."""

import asyncio
import logging
import os
import shutil
import socket
import tempfile
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.cluster import quiet, ray_internals
from orchestrator.config.settings import Settings
from workers.errors import ServingError
from workers.machine import environment

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
_SHUTDOWN_TIMEOUT_S = 60
_OBJECT_STORE_BYTES = 100 << 20  # Near Ray's minimum. Nothing large travels through it.
_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"

# By the program's name. The raylet exits when one of its agents does.
_VITAL = {"gcs_server": "GCS", "raylet": "raylet"}
_GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
_MARK = "SLICEWAY_EMBEDDED_RAY"
_LOOK_S = 0.1
_EXIT_TIMEOUT_S = 3
# Of --failure-timeout: how long a process may be stopped, and how long an orderly exit may take.
_FROZEN_SHARE = 0.3
_EXIT_SHARE = 0.6
_LEAST_PATIENCE_S = 2  # For the open requests to be told.


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def warn_of_short_stop(drain_timeout: float) -> None:
    wait = os.environ.get(_STOP_WAIT, "3")
    if in_ray_job() and wait.isdigit() and int(wait) < drain_timeout:
        logger.warning(
            "`ray job stop` kills a job after %s s, but --drain-timeout is %g s. Raise %s in the "
            "job's runtime environment.",
            *(wait, drain_timeout, _STOP_WAIT),
        )


def cluster_address(settings: Settings) -> str | None:
    """The cluster to join, or None to embed one."""
    return settings.ray_address or ("auto" if in_ray_job() else None)


@asynccontextmanager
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


@contextmanager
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
    """Refuses a wrong address, which Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ServingError(f"--ray-address must be HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise ServingError(f"no Ray cluster answers at {address}: {error}") from error


@contextmanager
def _embedded(settings: Settings, on_loss: Callable[[str], None]) -> Iterator[None]:
    logger.info("Starting embedded Ray")
    with tempfile.TemporaryDirectory(prefix="sliceway-") as name, ExitStack() as stack:
        folder = Path(name)
        processes = stack.enter_context(closing(RayProcesses(folder)))
        ray_internals.forget_token()
        stack.callback(ray_internals.forget_token)
        stack.callback(ray.shutdown)
        variables = quiet.SWITCHES | quiet.private_home(folder) | processes.variables
        with environment(variables), ray_internals.bare_head():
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
    with chdir(empty_folder):
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            raise ServingError(f"{failure}: {error}") from error


class RayProcesses:
    """Embedded Ray's processes, which are those that inherit `variables`.

    They cannot be found as our descendants, since a killed raylet's children are given to init.
    """

    def __init__(self, home: Path) -> None:
        self._home = home
        # Without the second, a process that sets its title writes over its variables.
        self.variables = {_MARK: str(home), "SPT_NOENV": "1"}
        self._closed = threading.Event()

    @contextmanager
    def watched(self, settings: Settings, on_loss: Callable[[str], None]) -> Iterator[None]:
        """Calls `on_loss`, on another thread, if a process dies or freezes that Ray needs.

        Ray can replace none of them. `close` must follow within the failure timeout.
        """
        vital = {_VITAL[name]: p for p, name in self._find().items() if name in _VITAL}
        if missing := sorted(set(_VITAL.values()) - vital.keys()):
            raise ServingError(f"embedded Ray's {' and '.join(missing)} ended as it started")
        over = threading.Event()

        def watch() -> None:
            if fault := _await_fault(vital, _FROZEN_SHARE * settings.failure_timeout, over):
                cause = f"embedded Ray's {fault}, so the server has stopped"
                on_loss(cause)
                patience_s = max(_EXIT_SHARE * settings.failure_timeout, _LEAST_PATIENCE_S)
                self._enforce_exit(cause, patience_s)

        threading.Thread(target=watch, name="ray-watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def close(self) -> None:
        """Kills them all: agents and workers outlive Ray's shutdown, for good if frozen."""
        processes = list(self._find())
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for _ in range(round(_EXIT_TIMEOUT_S / _LOOK_S)):
            if all(_status(process) in _GONE for process in processes):
                break
            psutil.wait_procs(processes, _LOOK_S)
        self._closed.set()

    def _enforce_exit(self, cause: str, patience_s: float) -> None:
        """Exits unless `close` follows in time: without a GCS, a call to Ray blocks for good."""
        if self._closed.wait(patience_s):
            return
        logger.error("%s", cause)
        self.close()
        shutil.rmtree(self._home, ignore_errors=True)
        os._exit(1)

    def _find(self) -> dict[psutil.Process, str]:
        """Each process with its program's name."""
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get(_MARK) == str(self._home):
                    found[process] = process.name()
        return found


def _await_fault(
    vital: dict[str, psutil.Process], patience_s: float, over: threading.Event
) -> str | None:
    """What has become of one of the processes; None if `over` is set first."""
    stopped_for: Counter[str] = Counter()
    # Looks are counted, not timed, so that a pause of the whole process group blames nobody.
    while not over.wait(_LOOK_S):
        for role, process in vital.items():
            status = _status(process)
            stopped_for[role] = stopped_for[role] + 1 if status == psutil.STATUS_STOPPED else 0
            if status in _GONE and not over.is_set():
                return f"{role} (process {process.pid}) has died"
            if stopped_for[role] * _LOOK_S > patience_s:
                process.kill()  # Ray's shutdown would wait for it.
                return f"{role} (process {process.pid}) is frozen"
    return None


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD

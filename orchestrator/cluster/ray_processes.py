"""Watches the processes of embedded Ray, and ends them all when it is over."""

import logging
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from orchestrator.config.settings import Settings
from workers.errors import ServingError

logger = logging.getLogger(__name__)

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


class RayProcesses:
    """The processes that inherit `variables`.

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
        """Ray's agents and workers outlive its shutdown by a moment, or for good if frozen."""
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
        """Without a GCS, a call to Ray blocks its thread for good, even the event loop's."""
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

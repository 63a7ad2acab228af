"""The class that Ray runs on each host: a thin shell that the controller calls during start-up.

The controller imports this module, so it must not import JAX until it runs on a worker.
"""

import os
import socket

from workers.messages import (
    HostFacts,
    HostSetup,
    LoadReport,
    Progress,
    StagePlan,
    WarmReport,
    Wiring,
)
from workers.runtime.links import Inbox, Link, join_address


class Worker:
    """`progress` and `compilations_since_ready` may be called while another method runs."""

    def __init__(self) -> None:
        self._progress = Progress("starting", 0, 0)

    def propose_coordinator(self, address: str) -> str:
        """A free port on this host, at which its stage's hosts can meet."""
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return join_address(address, probe.getsockname()[1])

    def start(self, setup: HostSetup) -> HostFacts:
        # The planner budgets a GPU's memory itself; JAX would offer only three quarters.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
        from workers.runtime.host import Host

        self._host = Host(setup, self._note_progress)
        return self._host.facts()

    def listen(self, address: str, epoch: bytes) -> str:
        self._epoch, self._inbox = epoch, Inbox(address, epoch)
        return self._inbox.address

    def connect(self, wiring: Wiring, timeout_s: float) -> list[str]:
        """Opens this host's links. Returns the senders that could not reach it."""
        self._links = [Link(address, self._epoch, wiring.name) for address in wiring.receivers]
        self._greetings = [Link(address, self._epoch, wiring.name) for address in wiring.peers]
        return self._inbox.await_senders(wiring.senders, timeout_s)

    def load(self, plan: StagePlan) -> LoadReport:
        return self._host.load(plan)

    def allocate(self) -> None:
        self._host.allocate()

    def compile(self) -> None:
        self._host.compile()

    def rehearse(self) -> WarmReport:
        return self._host.rehearse()

    def serve(self) -> None:
        """Never returns, so the call fails exactly when this worker does."""
        self._host.serve(self._inbox, self._links)

    def progress(self) -> Progress:
        return self._progress

    def compilations_since_ready(self) -> int:
        return self._host.compilations_since_warm()

    def _note_progress(self, activity: str, done: int, total: int) -> None:
        self._progress = Progress(activity, done, total)

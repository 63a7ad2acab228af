"""The controller's handles to workers, and calls to them that neither hang nor hide who failed."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from _sliceway.remote import Worker
from orchestrator.cluster.nodes import live_nodes
from orchestrator.cluster.placement.pool import Reservation
from orchestrator.config.settings import Settings
from orchestrator.tasks import all_of, background
from workers.errors import ServingError
from workers.messages.startup import (
    Heartbeat,
    HostFacts,
    LoadReport,
    Progress,
    TimeSpent,
    WarmReport,
)

logger = logging.getLogger(__name__)


HEARTBEAT_S = 0.25

_RemoteWorker: Any = ray.remote(Worker)


@dataclass(eq=False)
class WorkerHandle:
    name: str
    stage: int
    rank: int
    host: Reservation
    actor: Any  # Ray's handle to a `Worker`.
    # Each is set when the worker has got that far.
    facts: HostFacts | None = None
    load: LoadReport | None = None
    warm: WarmReport | None = None
    heartbeat: Heartbeat | None = None  # The latest.

    def note(self, heartbeat: Heartbeat) -> None:
        """Heartbeats may overtake each other, and a counter that fell would look like a restart."""
        if self.heartbeat is None or heartbeat.number > self.heartbeat.number:
            self.heartbeat = heartbeat


class PipelineFailure(ServingError):
    """`stages` are those that have to be replaced. For a cut link there may be none."""

    def __init__(self, message: str, stages: Collection[int] = ()) -> None:
        super().__init__(message)
        self.stages = frozenset(stages)


class HostLost(PipelineFailure):
    """A worker is gone or silent, which says nothing against the model or the settings."""


class NodeDraining(PipelineFailure):
    """Nothing has broken yet."""


def spawn_worker(label: str, stage: int, rank: int, host: Reservation) -> WorkerHandle:
    resources = dict(host.resources)
    actor = _RemoteWorker.options(
        num_cpus=resources.pop("CPU", 0),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        max_concurrency=8,
        scheduling_strategy=PlacementGroupSchedulingStrategy(host.group, host.bundle),
    ).remote()
    return WorkerHandle(
        f"{label}stage {stage} host {rank} ({host.address})", stage, rank, host, actor
    )


async def explained(worker: WorkerHandle, doing: str, call: Awaitable[Any]) -> Any:
    """The call's result; or a failure that names the worker and the cause."""
    try:
        return await call
    except RayTaskError as error:
        cause = str(error.cause)
        if not isinstance(error.cause, ServingError):
            logger.debug("%s raised:\n%s", worker.name, error)
            cause = f"{type(error.cause).__name__}: {cause}"
        raise PipelineFailure(
            f"{worker.name} failed while {doing}: {cause}", [worker.stage]
        ) from error
    except RayError as error:
        cause = str(error).strip().splitlines()[-1].partition(" Worker exit detail")[0]
        raise HostLost(f"{worker.name} died while {doing}: {cause}", [worker.stage]) from error


async def monitor_heartbeat(
    worker: WorkerHandle,
    doing: str,
    settings: Settings,
    heard: Callable[[WorkerHandle, Heartbeat], None],
) -> None:
    """Polls the worker for its heartbeat, and raises when it dies or falls silent."""
    while True:
        silence_s = settings.silence_timeout
        if worker.heartbeat is None:
            silence_s = settings.startup_timeout  # Ray may be installing its environment.
        elif worker.facts is None:
            silence_s *= 4  # Loading JAX's libraries holds up all of its threads.
        with background(explained(worker, doing, worker.actor.heartbeat.remote())) as answer:
            # Waits are counted, not timed, so that a pause of the controller blames nobody.
            for _ in range(max(1, round(silence_s / HEARTBEAT_S))):
                await asyncio.wait([answer], timeout=HEARTBEAT_S)
                if answer.done():
                    break
                # Ray would keep an actor waiting for its bundle to be placed again.
                if worker.heartbeat is None and worker.host.node_id not in {
                    n.id for n in live_nodes()
                }:
                    raise HostLost(f"the node of {worker.name} is lost", [worker.stage])
            else:
                raise HostLost(
                    f"{worker.name} gave no answer for {silence_s:.3g} s while {doing}: it is "
                    "frozen, or its node is lost",
                    [worker.stage],
                )
            worker.note(answer.result())
            heard(worker, answer.result())
        await asyncio.sleep(HEARTBEAT_S)


_ANSWER_TIMEOUT_S = 1
_WITH_PROGRESS = ("loading", "compiling")

ShowProgress = Callable[[str, Progress], None]  # Takes a worker's name.
Call = Callable[[WorkerHandle], Awaitable[Any]]


class WorkerGroup:
    def __init__(
        self, workers: Sequence[WorkerHandle], settings: Settings, show: ShowProgress
    ) -> None:
        self.workers = workers
        self._settings, self._show = settings, show
        self._heartbeats: dict[WorkerHandle, Heartbeat] = {}
        self._last_progress = 0.0

    async def call(
        self, doing: str, call: Call, patience_s: float | None = None
    ) -> dict[WorkerHandle, Any]:
        """Each worker's answer. Fails when one does, or when none gets on for `patience_s`."""
        patience_s = patience_s or self._settings.startup_timeout
        self._last_progress = time.monotonic()
        with ExitStack() as stack:
            tasks, heartbeats = {}, []
            for m in self.workers:
                tasks[m] = stack.enter_context(background(explained(m, doing, call(m))))
                heartbeat = monitor_heartbeat(m, doing, self._settings, self._heard)
                heartbeats.append(stack.enter_context(background(heartbeat)))
            while busy := {m: task for m, task in tasks.items() if not task.done()}:
                if time.monotonic() - self._last_progress > patience_s:
                    raise PipelineFailure(
                        f"{', '.join(m.name for m in busy)} made no progress in {patience_s:g} s "
                        f"while {doing}",
                        [m.stage for m in busy],
                    )
                done, _ = await asyncio.wait(
                    [*busy.values(), *heartbeats],
                    timeout=HEARTBEAT_S,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in [*done, *(task for task in tasks.values() if task.done())]:
                    task.result()
            answers = {m: task.result() for m, task in tasks.items()}
        # Progress that was shown is shown to its end.
        shown = [m for m in self.workers if m.warm is None and doing in _WITH_PROGRESS]
        for worker, last in (await take_heartbeats(shown)).items():
            self._heard(worker, last)
        return answers

    def _heard(self, worker: WorkerHandle, heartbeat: Heartbeat) -> None:
        heartbeat = heartbeat._replace(
            number=0, time_spent=TimeSpent()
        )  # These change without progress.
        if heartbeat != self._heartbeats.get(worker):
            self._heartbeats[worker], self._last_progress = heartbeat, time.monotonic()
            if heartbeat.progress.total and worker.warm is None:
                self._show(worker.name, heartbeat.progress)


async def take_heartbeats(workers: Sequence[WorkerHandle]) -> dict[WorkerHandle, Heartbeat]:
    """Of those workers that answer promptly."""
    if not workers:
        return {}
    with ExitStack() as stack:
        tasks = {m: stack.enter_context(background(m.actor.heartbeat.remote())) for m in workers}
        done, _ = await asyncio.wait(tasks.values(), timeout=_ANSWER_TIMEOUT_S)
        return {m: t.result() for m, t in tasks.items() if t in done and not t.exception()}


_PIECE_BYTES = 1 << 20
_WRITING_S = 300  # A long trace takes a while to write out.
_READING_S = 30


async def trace_hosts(
    hosts: Mapping[str, WorkerHandle], seconds: float
) -> AsyncGenerator[tuple[str, bytes], None]:
    """Pieces of files, which are named after the keys of `hosts`. Raises `ServingError`."""
    patience_s = seconds + _WRITING_S
    traces = await all_of(
        *(_ask(worker, worker.actor.trace.remote(seconds), patience_s) for worker in hosts.values())
    )
    for (name, worker), sizes in zip(hosts.items(), traces, strict=True):
        for suffix, size in sizes.items():
            for start in range(0, size, _PIECE_BYTES):
                call = worker.actor.read_trace.remote(suffix, start, _PIECE_BYTES)
                yield f"{name}.{suffix}", await _ask(worker, call, _READING_S)


async def _ask(worker: WorkerHandle, call: Awaitable[Any], patience_s: float) -> Any:
    try:
        return await asyncio.wait_for(explained(worker, "tracing", call), patience_s)
    except TimeoutError:
        raise ServingError(f"{worker.name} gave no trace in {patience_s:g} s") from None

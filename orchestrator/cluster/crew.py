"""The workers of a pipeline, and calls to all of them that neither hang nor hide who failed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.placement import Reservation
from orchestrator.tasks import background, first_of
from workers.errors import ServingError
from workers.messages import Progress
from workers.runtime.actor import Worker

logger = logging.getLogger(__name__)

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 2

ShowProgress = Callable[[str, Progress], None]  # Takes a worker's name.


@dataclass(frozen=True, eq=False)
class Member:
    stage: int
    rank: int
    host: Reservation
    actor: Any  # Ray's handle to a `Worker`.

    @property
    def name(self) -> str:
        return f"stage {self.stage} host {self.rank} ({self.host.address})"


class Crew:
    def __init__(self, stages: list[list[Member]], patience_s: float, show: ShowProgress) -> None:
        self.stages = stages
        self.members = [member for stage in stages for member in stage]
        self._patience_s, self._show = patience_s, show
        self._progress: dict[Member, Progress] = {}

    async def call(self, doing: str, call: Callable[[Member], Awaitable[Any]]) -> dict[Member, Any]:
        """Each member's answer. Fails when one does, or when none gets on for too long."""
        last_progress = time.monotonic()
        with self._each(lambda member: _explained(member, doing, call(member))) as tasks:
            while True:
                done, busy = await asyncio.wait(
                    tasks.values(), timeout=_POLL_S, return_when=asyncio.FIRST_EXCEPTION
                )
                answers = {member: task.result() for member, task in tasks.items() if task in done}
                if await self._poll_progress():
                    last_progress = time.monotonic()
                if not busy:
                    return answers
                if time.monotonic() - last_progress > self._patience_s:
                    late = ", ".join(member.name for member in tasks if member not in answers)
                    raise ServingError(
                        f"{late} made no progress in {self._patience_s:g} s while {doing} "
                        "(--startup-timeout)"
                    )

    async def serve(self) -> None:
        """Sets the workers running steps, and raises when one of them fails."""
        await first_of(*(_explained(m, "serving", m.actor.serve.remote()) for m in self.members))

    async def ask(self, call: Callable[[Member], Awaitable[Any]]) -> dict[Member, Any]:
        """The answers of those who give one promptly."""
        with self._each(call) as tasks:
            done, _ = await asyncio.wait(tasks.values(), timeout=_ANSWER_TIMEOUT_S)
            return {m: t.result() for m, t in tasks.items() if t in done and not t.exception()}

    @contextmanager
    def _each(
        self, call: Callable[[Member], Awaitable[Any]]
    ) -> Iterator[dict[Member, asyncio.Future[Any]]]:
        with ExitStack() as stack:
            yield {member: stack.enter_context(background(call(member))) for member in self.members}

    async def _poll_progress(self) -> bool:
        answers = await self.ask(lambda member: member.actor.progress.remote())
        news = {m: progress for m, progress in answers.items() if progress != self._progress.get(m)}
        self._progress |= news
        for member, progress in news.items():
            if progress.total:
                self._show(member.name, progress)
        return bool(news)


@contextmanager
def hire(
    hosts: Sequence[Reservation], per_stage: int, patience_s: float, show: ShowProgress
) -> Iterator[Crew]:
    """Starts a worker on each host, and kills them all at the end."""
    remote_worker: Any = ray.remote(Worker)
    members = []
    try:
        for number, host in enumerate(hosts):
            resources = dict(host.resources)
            actor = remote_worker.options(
                num_cpus=resources.pop("CPU", 0),
                num_gpus=resources.pop("GPU", 0),
                resources=resources,
                max_concurrency=4,
                scheduling_strategy=PlacementGroupSchedulingStrategy(host.group),
            ).remote()
            members.append(Member(*divmod(number, per_stage), host, actor))
        stages = [members[first : first + per_stage] for first in range(0, len(members), per_stage)]
        yield Crew(stages, patience_s, show)
    finally:
        for member in members:
            ray.kill(member.actor)


async def _explained(member: Member, doing: str, call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, ServingError):
            raise ServingError(f"{member.name} failed while {doing}: {cause}") from error
        logger.error("%s raised:\n%s", member.name, error.traceback_str)
        raise ServingError(f"{member.name} failed while {doing}: {cause!r}") from error
    except RayError as error:
        detail = str(error).strip().splitlines()[-1].partition(" Some common causes")[0]
        raise ServingError(f"{member.name} died while {doing}: {detail}") from error

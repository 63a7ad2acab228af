"""A worker as the controller knows it, and how its failures are told."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from _sliceway.remote import Worker
from orchestrator.cluster.nodes import live_nodes
from orchestrator.cluster.placement import Reservation
from orchestrator.settings import Settings
from orchestrator.tasks import background
from workers.errors import ServingError
from workers.messages import HostFacts, LoadReport, Pulse, WarmReport

logger = logging.getLogger(__name__)

PULSE_S = 0.25

_RemoteWorker: Any = ray.remote(Worker)


@dataclass(eq=False)
class Member:
    name: str
    stage: int
    rank: int
    host: Reservation
    actor: Any  # Ray's handle to a `Worker`.
    # Each is set when the worker has got that far.
    facts: HostFacts | None = None
    load: LoadReport | None = None
    warm: WarmReport | None = None
    pulse: Pulse | None = None  # The latest.

    def note(self, pulse: Pulse) -> None:
        """Pulses may overtake each other, and a counter that fell would look like a restart."""
        if self.pulse is None or pulse.number > self.pulse.number:
            self.pulse = pulse


class PipelineFailure(ServingError):
    """`stages` are those that have to be replaced. For a cut link there may be none."""

    def __init__(self, message: str, stages: Collection[int] = ()) -> None:
        super().__init__(message)
        self.stages = frozenset(stages)


class HostLost(PipelineFailure):
    """A worker is gone or silent, which says nothing against the model or the settings."""


class NodeDraining(PipelineFailure):
    """Nothing has broken yet."""


def hire(label: str, stage: int, rank: int, host: Reservation) -> Member:
    resources = dict(host.resources)
    actor = _RemoteWorker.options(
        num_cpus=resources.pop("CPU", 0),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        max_concurrency=8,
        scheduling_strategy=PlacementGroupSchedulingStrategy(host.group, host.bundle),
    ).remote()
    return Member(f"{label}stage {stage} host {rank} ({host.address})", stage, rank, host, actor)


async def explained(member: Member, doing: str, call: Awaitable[Any]) -> Any:
    """The call's result; or a failure that names the member and the cause."""
    try:
        return await call
    except RayTaskError as error:
        cause = str(error.cause)
        if not isinstance(error.cause, ServingError):
            logger.debug("%s raised:\n%s", member.name, error)
            cause = f"{type(error.cause).__name__}: {cause}"
        raise PipelineFailure(
            f"{member.name} failed while {doing}: {cause}", [member.stage]
        ) from error
    except RayError as error:
        cause = str(error).strip().splitlines()[-1].partition(" Worker exit detail")[0]
        raise HostLost(f"{member.name} died while {doing}: {cause}", [member.stage]) from error


async def keep_pulse(
    member: Member, doing: str, settings: Settings, heard: Callable[[Member, Pulse], None]
) -> None:
    """Asks the member for its pulse again and again, and raises when it dies or falls silent."""
    while True:
        silence_s = settings.silence_timeout
        if member.pulse is None:
            silence_s = settings.startup_timeout  # Ray may be installing its environment.
        elif member.facts is None:
            silence_s *= 4  # Loading JAX's libraries holds up all of its threads.
        with background(explained(member, doing, member.actor.pulse.remote())) as answer:
            # Waits are counted, not timed, so that a pause of the controller blames nobody.
            for _ in range(max(1, round(silence_s / PULSE_S))):
                await asyncio.wait([answer], timeout=PULSE_S)
                if answer.done():
                    break
                # Ray would keep an actor waiting for its bundle to be placed again.
                if member.pulse is None and member.host.node_id not in {n.id for n in live_nodes()}:
                    raise HostLost(f"the node of {member.name} is lost", [member.stage])
            else:
                raise HostLost(
                    f"{member.name} gave no answer for {silence_s:.3g} s while {doing}: it is "
                    "frozen, or its node is lost",
                    [member.stage],
                )
            member.note(answer.result())
            heard(member, answer.result())
        await asyncio.sleep(PULSE_S)

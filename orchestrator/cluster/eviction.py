"""Notices nodes that Ray has been told are about to go, as when a pod is deleted or preempted."""

import asyncio
import logging
import os
from collections.abc import Collection

import ray
import ray._private.state

from orchestrator.cluster.connection import in_ray_job

logger = logging.getLogger(__name__)

_POLL_S = 0.5
_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())  # Ray has no public way to ask.


async def until_draining(node_ids: Collection[str]) -> set[str]:
    """Returns those of the nodes that are, once any is."""
    while True:
        await asyncio.sleep(_POLL_S)
        if leaving := (await asyncio.to_thread(draining_nodes)).intersection(node_ids):
            return leaving


async def until_evicted() -> None:
    """The signal that ends the controller's node never reaches the controller itself."""
    await until_draining([ray.get_runtime_context().get_node_id()])


def warn_of_short_stop(drain_timeout: float) -> None:
    wait = os.environ.get(_STOP_WAIT, "3")
    if in_ray_job() and wait.isdigit() and int(wait) < drain_timeout:
        logger.warning(
            "`ray job stop` kills a job after %s s, but --drain-timeout is %g s. Raise %s in the "
            "job's runtime environment.",
            *(wait, drain_timeout, _STOP_WAIT),
        )

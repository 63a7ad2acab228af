"""Notices nodes that are about to go, as when a pod is deleted, and the loss of our own."""

import asyncio
import logging
import os
from collections.abc import Collection

import ray

from orchestrator.cluster.connection import in_ray_job
from orchestrator.cluster.nodes import live_nodes
from orchestrator.cluster.ray_internals import draining_nodes
from orchestrator.tasks import in_daemon_thread
from workers.errors import ServingError

logger = logging.getLogger(__name__)

_POLL_S = 0.5
_OWN_NODE_POLL_S = 2
_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"


async def until_draining(node_ids: Collection[str]) -> set[str]:
    """Returns those of the nodes that are, once any is."""
    while True:
        await asyncio.sleep(_POLL_S)
        if leaving := (await in_daemon_thread(draining_nodes, "nodes")).intersection(node_ids):
            return leaving


async def until_evicted() -> None:
    """The signal that ends the controller's node never reaches the controller itself."""
    await until_draining([ray.get_runtime_context().get_node_id()])


async def watch_own_node() -> None:
    """Raises once Ray counts the controller's node as dead, after which no worker can be had."""
    own = ray.get_runtime_context().get_node_id()
    while own in {node.id for node in await in_daemon_thread(live_nodes, "nodes")}:  # noqa: ASYNC110
        await asyncio.sleep(_OWN_NODE_POLL_S)
    raise ServingError("Ray has lost the controller's node; start Ray there, and the server, again")


def warn_of_short_stop(drain_timeout: float) -> None:
    wait = os.environ.get(_STOP_WAIT, "3")
    if in_ray_job() and wait.isdigit() and int(wait) < drain_timeout:
        logger.warning(
            "`ray job stop` kills a job after %s s, but --drain-timeout is %g s. Raise %s in the "
            "job's runtime environment.",
            *(wait, drain_timeout, _STOP_WAIT),
        )

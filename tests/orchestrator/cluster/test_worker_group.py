import asyncio

import pytest
from ray.exceptions import RayTaskError

from orchestrator.cluster.worker_group import PipelineFailure, WorkerHandle, explained


def test_any_exception_in_a_worker_becomes_a_failure_of_its_stage():
    async def call():
        # What awaiting an actor's method raises: an instance of both classes.
        raise RayTaskError("settle", "its traceback", OSError("peer reset")).as_instanceof_cause()

    worker = WorkerHandle("stage 1 host 0", 1, 0, host=None, actor=None)
    with pytest.raises(PipelineFailure, match="failed while settling: OSError: peer reset") as info:
        asyncio.run(explained(worker, "settling", call()))
    assert info.value.stages == {1}

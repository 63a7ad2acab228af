"""What recovery must not do, where it gives up, and what happens around the controller's end."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from grpc import StatusCode

from sliceway import Client, SlicewayError
from tests.support import faults, reference
from tests.support.checkpoints import copy_of, edit_tensors
from tests.support.clients import health
from tests.support.faults.sitecustomize import POISON, SLOW, UNHEARD
from tests.support.installs import ROOT
from tests.support.processes import Server, wait_until
from tests.support.streams import JOBS, LONG_CONTEXT, ROOMY, recovered, run_streams, strike

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tiny):
    return tiny("llama", **LONG_CONTEXT)


def with_faults(tmp_path):
    path = os.pathsep.join([str(Path(faults.__file__).parent), str(ROOT)])
    return {"PYTHONPATH": path, "FAULTS": str(tmp_path), "SLOW_STEP_S": "9"}


def test_a_request_that_kills_workers_fails_alone(folder, tmp_path):
    with Server(folder, *ROOMY, env=with_faults(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        client, poisoned = server.client, []
        server.ready()
        undisturbed = run_streams(client, jobs=JOBS[:4])

        def disturb():
            poisoned.append(pool.submit(client.generate, [POISON] * 3, max_tokens=5))

        assert run_streams(client, disturb, JOBS[:4]) == undisturbed
        with pytest.raises(SlicewayError, match=r"INTERNAL: .*each time that it ran this request"):
            poisoned[0].result()
        assert server.ready().recoveries == 4


def test_a_slow_step_is_no_failure_but_a_stuck_collective_is(folder, tmp_path):
    flags = ["-tp", 2, "--devices-per-host", 1, "--failure-timeout", 6, *ROOMY]
    with Server(folder, *flags, env=with_faults(tmp_path)) as server:
        before = server.ready()
        for token, recoveries in ((SLOW, 0), (UNHEARD, 1)):
            result = server.client.generate(
                [token] * 3, max_tokens=12, temperature=0, ignore_eos=True
            )
            assert result.token_ids == reference.greedy(folder, [token] * 3)
            assert server.client.status().recoveries == recoveries
        after, replaced = recovered(server.client, before)
        assert (replaced, "stuck in a collective" in after.last_failure) == ({0}, True)


def test_a_kill_during_the_first_load_and_then_weights_that_changed(folder, tmp_path):
    folder = copy_of(folder, tmp_path)
    with Server(folder, "--max-recoveries", 1, *ROOMY) as server:
        wait_until(lambda: "Loading weights" in server.log, 200)
        strike(server.client.status(), 0)
        before = server.ready()
        assert "stage 0 host 0 (127.0.0.1) died" in server.log

        edit_tensors(folder / "model.safetensors", lambda t: t["model.norm.weight"].mul_(2))
        with (
            Client(server.address, resume_timeout=0) as client,
            pytest.raises(SlicewayError, match=r"UNAVAILABLE.*giving up after 2") as failure,
        ):
            run_streams(client, lambda: strike(before, 0))
        assert f"not {before.weights_fingerprint}" in failure.value.message
        assert server.wait() == 1


def test_overload_draining_and_a_killed_controller(folder):
    flags = [*ROOMY, "--max-queued-requests", 8]
    with Server(folder, *flags) as first, Server(folder, *flags) as second:
        (worker,), _ = first.ready().workers, second.ready()
        undisturbed = run_streams(first.client)

        # With the worker held still, nothing leaves the queue.
        os.kill(worker.pid, signal.SIGSTOP)
        with ThreadPoolExecutor(20) as pool:
            calls = [pool.submit(first.client.generate, [5] * 9, max_tokens=1) for _ in range(20)]
            wait_until(lambda: sum(call.done() for call in calls) >= 4)
            os.kill(worker.pid, signal.SIGCONT)
        refusals = [call.exception() for call in calls if call.exception()]
        assert 4 <= len(refusals) <= 12
        assert all(r.code is StatusCode.RESOURCE_EXHAUSTED and r.retry_after > 0 for r in refusals)

        with Client([first.address, second.address]) as client:
            assert run_streams(client, first.process.kill) == undisturbed
            assert client.address == second.address
        wait_until(
            lambda: (
                not psutil.pid_exists(worker.pid) or psutil.Process(worker.pid).status() == "zombie"
            )
        )
        first.family.kill()  # Ray's agents take a minute to notice.

        def drain():
            wait_until(lambda: second.client.status().requests.running == 8)
            second.process.terminate()
            wait_until(lambda: health(second.address)[0] == "NOT_SERVING")
            with pytest.raises(SlicewayError, match="UNAVAILABLE: the server is shutting down"):
                second.client.generate([5], max_tokens=1)

        long_jobs = [job | {"max_tokens": 2000} for job in JOBS[:1]] + JOBS[1:]
        assert [t[:300] for t in run_streams(second.client, drain, long_jobs)] == undisturbed
        assert second.wait() == 0

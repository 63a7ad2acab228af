"""Faults on the controller's own side: in its code, and in the Ray that it has embedded."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from sliceway import SlicewayError
from tests.support import faults, reference
from tests.support.clients import health
from tests.support.faults.sitecustomize import BREAKS_A_TIMER, UNSENDABLE
from tests.support.installs import ROOT
from tests.support.processes import SMALL, Server, wait_until
from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": reference.NEW_TOKENS, "temperature": 0, "ignore_eos": True, "timeout": 100}
(PROMPT,) = reference.prompts([5])


def failure_of_an_open_request(server, fault):
    """The worker is stopped, so that the request is still open when `fault` has happened."""
    os.kill(server.ready().workers[0].pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.client.generate, PROMPT, **GREEDY)
        wait_until(lambda: server.client.status().requests.running)
        fault()
        return answer.exception()


def test_an_exception_in_dispatch_costs_its_requests_and_one_in_a_timer_the_server(tiny):
    path = os.pathsep.join([str(Path(faults.__file__).parent), str(ROOT)])
    env = {"PYTHONPATH": path, "CONTROLLER_FAULTS": "1"}
    with Server(tiny("llama"), *SMALL, env=env) as server:
        before = server.ready()
        with pytest.raises(SlicewayError, match=r"INTERNAL: scheduling failed .* OverflowError"):
            server.client.generate([UNSENDABLE], **GREEDY)
        answer = server.client.generate(PROMPT, **GREEDY)
        assert answer.token_ids == reference.greedy(tiny("llama"), PROMPT)
        after = server.client.status()
        assert (after.recoveries, after.workers[0].pid) == (1, before.workers[0].pid)
        assert "OverflowError" in after.last_failure
        assert health(server.address) == ("SERVING", "")

        with pytest.raises(SlicewayError, match=r"UNAVAILABLE: background work .* AttributeError"):
            server.client.generate([BREAKS_A_TIMER], **GREEDY)
        assert server.wait() == 1
        assert "error: background work (Router.attach)" in server.log


@pytest.mark.parametrize(
    ("program", "number", "cause"),
    [
        ("raylet", signal.SIGKILL, "raylet (process {}) has died"),
        ("gcs_server", signal.SIGKILL, "GCS (process {}) has died"),
        ("gcs_server", signal.SIGSTOP, "GCS (process {}) is frozen"),
    ],
    ids=["raylet killed", "GCS killed", "GCS frozen"],
)
def test_losing_embedded_ray_fails_the_requests_and_leaves_no_process(tiny, program, number, cause):
    with Server(tiny("llama"), "--failure-timeout", 30, *SMALL) as server:
        server.ready()
        (victim,) = (each for each in server.family.alive() if each.name() == program)
        cause = f"embedded Ray's {cause.format(victim.pid)}"
        error = failure_of_an_open_request(server, lambda: victim.send_signal(number))
        assert (error.code, cause in error.message) == (StatusCode.UNAVAILABLE, True), error
        assert server.wait() == 1
        assert cause in server.log.splitlines()[-1]


def test_a_controller_that_is_stuck_in_a_call_to_a_dead_gcs_still_exits(tiny):
    """It asks the GCS again and again, on its event loop, for a GPU that is not there."""
    with Server(tiny("llama"), "--device", "gpu", "--failure-timeout", 3) as server:
        wait_until(lambda: "Embedded Ray has started" in server.log, 200)
        (gcs,) = (each for each in server.family.alive() if each.name() == "gcs_server")
        gcs.kill()
        assert server.wait() == 1
        assert f"GCS (process {gcs.pid}) has died" in server.log.splitlines()[-1]


def test_losing_the_controller_s_node_of_a_cluster_fails_the_requests(tiny, tmp_path):
    with ray_cluster(tmp_path, nodes=1) as cluster, cluster.serve(tiny("llama"), *SMALL) as server:
        error = failure_of_an_open_request(server, cluster.kill_head_raylet)
        assert "Ray has lost the controller's node" in error.message
        assert server.wait() == 1

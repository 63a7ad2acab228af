"""Three stages on a cluster with a spare node. One server has to outlive all these tests."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import reference
from tests.support.clients import assert_matches_reference, health
from tests.support.processes import wait_until
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import JOBS, LONG_CONTEXT, ROOMY, pids, recovered, run_streams, strike


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("ray"), nodes=4) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, tiny):
    folder = tiny("llama", **LONG_CONTEXT)
    with cluster.serve(
        folder, "-pp", 3, "--max-steps-in-flight", 4, "--failure-timeout", 8, *ROOMY
    ) as server:
        server.ready()
        server.undisturbed = run_streams(server.client)
        yield server
        assert_matches_reference(server.client, folder)
        assert cluster.placement_groups() == 3
        assert server.stop() == 0


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_eight_streams_outlive_a_killed_stage(server, stage):
    before = server.ready()
    assert run_streams(server.client, lambda: strike(before, stage)) == server.undisturbed
    after, replaced = recovered(server.client, before)
    assert replaced == {stage}
    assert f"stage {stage} host 0" in after.last_failure
    assert after.workers[stage].node not in {worker.node for worker in before.workers}  # The spare.


def test_a_kill_during_prefill(server):
    before, client = server.ready(), server.client
    job = {"prompt": reference.prompts([2000], seed=1)[0], "max_tokens": 20, "seed": 1}
    with ThreadPoolExecutor(1) as pool:
        disturbed = pool.submit(client.generate, **job)
        wait_until(lambda: client.status().kv.used_pages >= 125)
        strike(before, 1)
        assert not disturbed.done()
    assert recovered(client, before)[1] == {1}
    assert disturbed.result().token_ids == client.generate(**job).token_ids


@pytest.mark.parametrize(
    ("number", "stage", "cause"), [(signal.SIGKILL, 2, "died"), (signal.SIGSTOP, 0, "frozen")]
)
def test_an_idle_failure_is_reported_and_new_requests_wait(server, number, stage, cause):
    before = server.ready()
    strike(before, stage, number)
    wait_until(lambda: health(server.address)[0] == "NOT_SERVING")
    status = server.client.status()
    assert status.state == "recovering"
    for detail in (status.detail, health(server.address)[1]):
        assert f"stage {stage} host 0" in detail
        assert cause in detail
    assert run_streams(server.client, jobs=JOBS[:2]) == server.undisturbed[:2]
    assert recovered(server.client, before)[1] == {stage}
    assert health(server.address) == ("SERVING", "")
    wait_until(lambda: not psutil.pid_exists(before.workers[stage].pid))


def test_more_failures_during_recovery(server):
    before, client = server.ready(), server.client

    def disturb():
        strike(before, 1)

        def loading():
            status = client.status()
            return pids(status).get((0, 1, 0)) not in (None, before.workers[1].pid) and status

        status = wait_until(loading)
        strike(status, 1)  # The replacement, while it loads,
        strike(status, 2)  # and a survivor.

    assert run_streams(client, disturb) == server.undisturbed
    assert recovered(client, before)[1] == {1, 2}


def test_a_lost_node(server, cluster):
    before = server.ready()
    lost = before.workers[1].node
    assert run_streams(server.client, lambda: cluster.kill_node(lost)) == server.undisturbed
    after, replaced = recovered(server.client, before)
    assert replaced == {1}
    assert lost not in {worker.node for worker in after.workers}

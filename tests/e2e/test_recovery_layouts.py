"""Recovery of stages that span hosts, and replicas."""

import signal
from functools import partial

import pytest

from tests.support.clients import assert_matches_reference, health
from tests.support.processes import wait_until
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import JOBS, LONG_CONTEXT, ROOMY, pids, recovered, run_streams, strike

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with ray_cluster(tmp_path, nodes=4) as cluster:
        yield cluster


def test_stages_that_span_hosts(cluster, tiny):
    folder = tiny("llama", **LONG_CONTEXT)
    jobs = [job | {"max_tokens": 60} for job in JOBS]
    flags = ["-pp", 2, "-tp", 2, "--devices-per-host", 1, "--failure-timeout", 10, *ROOMY]
    with cluster.serve(folder, *flags) as server:
        status, client = server.ready(), server.client
        undisturbed = run_streams(client, jobs=jobs)

        def assert_outlives(disturb, stage):
            assert run_streams(client, disturb, jobs) == undisturbed
            after, replaced = recovered(client, status)
            assert replaced == {stage}  # The other stage was not left stuck in a collective.
            return after

        status = assert_outlives(lambda: strike(status, 0, rank=1), 0)
        status = assert_outlives(lambda: strike(status, 1, signal.SIGSTOP), 1)

        def replace_nodes():
            for worker in status.workers[:2]:
                cluster.kill_node(worker.node)
            wait_until(lambda: "waiting for hosts" in client.status().detail)
            cluster.add_node()
            cluster.add_node()

        old_nodes = {worker.node for worker in status.workers[:2]}
        status = assert_outlives(replace_nodes, 0)
        assert not old_nodes & {worker.node for worker in status.workers}
        assert_matches_reference(client, folder)


def test_stages_on_one_slice_are_replaced_together(tmp_path, tiny):
    """The nodes are CPU hosts that carry the label which Ray gives to a TPU slice's hosts."""
    with ray_cluster(tmp_path, nodes=1) as cluster:
        for _ in range(2):
            cluster.add_node(tpu_slice="a")
        with cluster.serve(tiny("llama", **LONG_CONTEXT), "-pp", 3, *ROOMY) as server:
            status, found = server.ready(), []
            undisturbed = run_streams(server.client, jobs=JOBS[:2])
            for stage in (0, 1):  # At least one of any two is on the slice.
                disturb = partial(strike, status, stage)
                assert run_streams(server.client, disturb, JOBS[:2]) == undisturbed
                status, replaced = recovered(server.client, status)
                assert stage in replaced
                found.append(len(replaced))
            assert max(found) == 2


def test_streams_move_between_replicas(cluster, tiny):
    with cluster.serve(tiny("llama", **LONG_CONTEXT), "-dp", 2, "-pp", 2, *ROOMY) as server:
        before, client = server.ready(), server.client
        assert len({worker.node for worker in before.workers}) == 4
        assert before.kv.total_pages == 2 * 256
        undisturbed = run_streams(client)

        assert run_streams(client, lambda: strike(before, 1, replica=1)) == undisturbed
        assert health(server.address)[0] == "SERVING"
        before, _ = recovered(client, before)

        # There is no spare, so these streams can only finish on the other replica.
        leaving = before.workers[0]
        long_jobs = [job | {"max_tokens": 480} for job in JOBS]
        moved = run_streams(client, lambda: cluster.drain_node(leaving.node), long_jobs)
        assert [tokens[:300] for tokens in moved] == undisturbed
        status = wait_until(lambda: (s := client.status()).state == "recovering" and s)
        assert "replica 0 stage 0 host 0 (127.0.0.1) is draining" in status.detail
        assert (0, 0, 0) not in pids(status)
        assert health(server.address)[0] == "SERVING"
        cluster.add_node()
        assert recovered(client, before)[1] == {0}

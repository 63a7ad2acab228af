"""The command itself, with real Ray."""

from tests.support.clients import assert_matches_reference
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import JOBS, LONG_CONTEXT, ROOMY, recovered, run_streams, strike


def test_streams_on_a_stage_that_spans_hosts_outlive_a_killed_worker(tiny, tmp_path):
    folder, jobs = tiny("gemma2", **LONG_CONTEXT), [j | {"max_tokens": 60} for j in JOBS[:4]]
    flags = ["-pp", 2, "-tp", 2, "--devices-per-host", 1, *ROOMY]
    with ray_cluster(tmp_path, nodes=4) as cluster, cluster.serve(folder, *flags) as server:
        status, client = server.ready(), server.client
        assert len({worker.node for worker in status.workers}) == 4
        assert_matches_reference(client, folder)
        undisturbed = run_streams(client, jobs=jobs)
        assert run_streams(client, lambda: strike(status, 1), jobs) == undisturbed
        assert recovered(client, status)[1] == {1}

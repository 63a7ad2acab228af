"""Placement on Ray nodes that are declared as TPU or GPU hosts. None has such a device."""

import json
import re

import pytest

from tests.support.clients import assert_matches_reference
from tests.support.processes import ANY_PORTS, SMALL, run, wait_until
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import JOBS, LONG_CONTEXT, recovered, run_streams

pytestmark = pytest.mark.slow

REHEARSAL = ["--tpu", "v6e:2x4", "--device", "cpu", "--max-num-seqs", 2]
REHEARSAL += ["--max-num-batched-tokens", 8, "--kv-cache-tokens", 256]
# Left over from when the nodes were part of something else.
STALE = {"TPU_WORKER_HOSTNAMES": "gone-0,gone-1", "TPU_HOST_BOUNDS": "4,4,1"}
STALE |= {"MEGASCALE_NUM_SLICES": "2"}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """A broken slice, whose name comes first, and a sound one, whose worker 1 joined first."""
    with ray_cluster(tmp_path_factory.mktemp("ray"), nodes=0) as cluster:
        cluster.broken = cluster.add_tpu_hosts("a", [0])
        cluster.sound = cluster.add_tpu_hosts("b", [1, 0], **STALE)[::-1]
        yield cluster


@pytest.fixture
def cluster(nodes):
    yield nodes
    wait_until(lambda: nodes.placement_groups() == 0)


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", num_attention_heads=8, head_dim=16, **LONG_CONTEXT)


def command(cluster, *arguments):
    return run(*arguments, *ANY_PORTS, "--ray-address", cluster.address, env=cluster.env)


def test_the_live_cluster_is_planned_for_as_its_sound_slice(cluster, folder):
    plan = json.loads(command(cluster, "plan", folder, "--json").stdout)
    assert (plan["tpu"], plan["slices"], plan["hosts"]) == ("v6e:2x4", 1, 2)
    assert (plan["pipeline_parallel_size"], plan["tensor_parallel_size"]) == (1, 8)
    done = command(cluster, "plan", folder, "--slices", 2)
    assert done.returncode == 1
    assert "needs 4 hosts, but the cluster has room for 2" in done.stderr


def test_a_broken_slice_is_named_and_never_reserved(cluster, folder):
    done = command(cluster, "serve", folder, "--slices", 2, "--placement-timeout", 2)
    assert done.returncode == 1
    assert "wanted 4 (2 stages of 2) on 2 whole v6e:2x4 slice(s), but got 2" in done.stderr
    assert "a (v6e:2x4, broken: it lacks worker 1); b (v6e:2x4)" in done.stderr


def test_tpu_hosts_never_fall_back_to_their_cpus(cluster, folder):
    done = command(cluster, "serve", folder, "-tp", 4)
    assert (done.returncode, "Ready" in done.stderr) == (1, False)
    assert "JAX cannot use this host's TPU" in done.stderr


def test_each_host_is_a_stage_in_the_callers_group(cluster, folder):
    cluster.make_group("mine", [{"TPU": 4}] * 2, cluster.sound[::-1])
    with cluster.serve(folder, *REHEARSAL, "-pp", 2, "--placement-group", "mine") as server:
        status = server.ready()
        assert [(w.stage, w.node) for w in status.workers] == list(enumerate(cluster.sound))
        assert cluster.placement_groups() == 1
        assert_matches_reference(server.client, folder)
        replaced = re.findall("had these variables replaced: (.*)", server.log)
    assert len(replaced) == 2
    for line in replaced:
        assert {f"{name}={old}" for name, old in STALE.items()} <= {*line.split()}
        assert "TPU_TOPOLOGY=2x4" in line
    assert cluster.placement_groups() == 1  # It is still the caller's.
    done = command(cluster, "serve", folder, *REHEARSAL, "-pp", 4, "--placement-group", "mine")
    assert "needs 4 bundles with 4 TPU each, but the placement group mine has 2" in done.stderr
    cluster.remove_group("mine")


def test_replicas_share_a_slice_whose_lost_host_is_replaced(cluster, folder):
    with cluster.serve(folder, *REHEARSAL, "-dp", 2) as server:
        before = server.ready()
        assert [(w.replica, w.node) for w in before.workers] == list(enumerate(cluster.sound))
        cluster.kill_node(cluster.sound[1])
        cluster.sound[1:] = cluster.add_tpu_hosts("b", [1])
        after, _ = recovered(server.client, before)
        assert [worker.node for worker in after.workers] == cluster.sound
        assert after.workers[0].pid == before.workers[0].pid
        assert_matches_reference(server.client, folder)


def test_a_stage_on_each_slice_and_a_slice_that_is_replaced(cluster, folder):
    mended = cluster.broken + cluster.add_tpu_hosts("a", [1])
    jobs = [job | {"max_tokens": 30} for job in JOBS[:2]]
    with cluster.serve(folder, *REHEARSAL, "--slices", 2) as server:
        before, client = server.ready(), server.client
        assert [(w.stage, w.rank) for w in before.workers] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert [worker.node for worker in before.workers] == mended + cluster.sound
        assert cluster.placement_groups() == 4  # Each slice's hosts, and its marker.
        undisturbed, fresh = run_streams(client, jobs=jobs), []

        def replace_slice():
            cluster.kill_node(mended[1])  # Its worker 0 lives on.
            fresh.extend(cluster.add_tpu_hosts("c", [0, 1]))

        assert run_streams(client, replace_slice, jobs) == undisturbed
        after, replaced = recovered(client, before)
        assert ([w.node for w in after.workers], replaced) == (fresh + cluster.sound, {0})
        assert_matches_reference(client, folder)


def test_gpu_hosts_are_filled_and_never_fall_back_either(tmp_path, folder):
    with ray_cluster(tmp_path, nodes=0) as cluster:
        for _ in range(2):
            cluster.add_declared({"GPU": 2})
        done = command(cluster, "serve", folder, "-tp", 4, "--devices-per-host", 4)
        assert "--devices-per-host 4 is more than the 2 GPUs" in done.stderr
        done = command(cluster, "serve", folder, "-pp", 2, "-tp", 4, "--placement-timeout", 1)
        assert "wanted 4 (2 stages of 2) with 2 GPU free on each, but got 2" in done.stderr
        done = command(cluster, "serve", folder, *SMALL)
        assert (done.returncode, "JAX cannot use this host's GPU" in done.stderr) == (1, True)

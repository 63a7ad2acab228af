import os
from unittest import mock

import pytest

from orchestrator.cluster.topology import tpu_environment
from orchestrator.planning.hardware import parse_slice
from workers.runtime.actor import apply_environment

STALE = {"TPU_HOST_BOUNDS": "4,4,1", "TPU_VISIBLE_CHIPS": "0", "MEGASCALE_SLICE_ID": "1"}


def applied(shape, addresses, rank):
    with mock.patch.dict(os.environ, STALE | {"TPU_WORKER_ID": str(rank), "OTHER": "kept"}):
        overridden = apply_environment(tpu_environment(shape, addresses, rank))
        assert sorted(overridden) == sorted(f"{name}={old}" for name, old in STALE.items())
        assert not {"TPU_VISIBLE_CHIPS", "MEGASCALE_SLICE_ID"} & os.environ.keys()
        assert os.environ["OTHER"] == "kept"
        return dict(os.environ)


@pytest.mark.parametrize(
    ("name", "bounds"),
    [("v5e:2x4", "1,2,1"), ("v6e:4x8", "2,4,1"), ("v5p:2x2x4", "1,1,4"), ("tpu7x:2x4x4", "1,2,4")],
)
def test_a_stage_over_a_slice(name, bounds):
    shape = parse_slice(name)
    addresses = [f"10.0.0.{n}" for n in range(shape.hosts)]
    env = applied(shape, addresses, 1)
    assert (env["TPU_HOST_BOUNDS"], env["TPU_CHIPS_PER_HOST_BOUNDS"]) == (bounds, "2,2,1")
    assert (env["TPU_WORKER_ID"], env["TPU_TOPOLOGY"]) == ("1", shape.topology)
    assert env["TPU_WORKER_HOSTNAMES"].split(",") == addresses
    assert env["TPU_PROCESS_ADDRESSES"].startswith("10.0.0.0:8471,10.0.0.1:8471")


@pytest.mark.parametrize(
    ("shape", "topology", "chips"),
    [
        (parse_slice("v6e:4x4"), "2x2", "2,2,1"),
        (parse_slice("v5p:2x2x4"), "2x2x1", "2,2,1"),
        (parse_slice("v6e:2x4", host_devices=8), "2x4", "2,4,1"),
    ],
)
def test_a_stage_on_one_host(shape, topology, chips):
    env = applied(shape, ["10.0.0.3"], 0)
    assert (env["TPU_PROCESS_BOUNDS"], env["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", chips)
    assert (env["TPU_TOPOLOGY"], env["CLOUD_TPU_TASK_ID"]) == (topology, "0")
    assert env["TPU_PROCESS_ADDRESSES"] == "localhost:8471"

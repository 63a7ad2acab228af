from dataclasses import replace

import pytest

from orchestrator.cluster.placement import Reservation
from orchestrator.cluster.replica_plan import ReplicaPlan
from orchestrator.cluster.topology import SLICE_LABEL, Node
from tests.support import plans


def hosts(*slices):
    """One for each argument, which names its TPU slice or is None."""
    nodes = [Node("id", "127.0.0.1", True, {}, {SLICE_LABEL: s} if s else {}) for s in slices]
    return [Reservation(None, 0, {}, node) for node in nodes]


@pytest.fixture(scope="module")
def running(tiny):
    placed = ReplicaPlan(hosts=((),) * 3).filled(hosts(*[None] * 6))
    return placed.revised(stages=tuple(plans.plan(tiny("llama"), 3)), fingerprint="old")


def test_a_start_keeps_its_workers_as_the_plan_is_completed(running):
    empty = ReplicaPlan(hosts=((),) * 3)
    placed = empty.revised(hosts=running.hosts)
    split = placed.revised(stages=running.stages)
    assert empty.shared_stages(placed) == set()
    assert placed.shared_stages(split) == split.shared_stages(running) == {0, 1, 2}


def test_a_recovery_keeps_the_stages_that_have_their_hosts(running):
    spares = hosts(None, None, None, None)
    broken = running.without({0, 2})
    mended = broken.filled(spares)
    assert mended.hosts == (tuple(spares[:2]), running.hosts[1], tuple(spares[2:]))
    assert (mended.stages, mended.fingerprint) == (running.stages, "old")
    assert running.shared_stages(broken) == running.shared_stages(mended) == {1}
    assert running.version < broken.version < mended.version


def test_stages_on_one_slice_are_vacated_together():
    plan = ReplicaPlan(hosts=((),) * 4).filled(hosts("a", "a", "b", None))
    assert plan.shared_stages(plan.without({1})) == {2, 3}
    assert plan.shared_stages(plan.without({3})) == {0, 1, 2}


def test_a_stage_with_other_layers_or_weights_is_not_shared(running, tiny):
    first, second, last = running.stages
    moved = (first, replace(second, layers=range(second.layers.start, 4)))
    assert running.shared_stages(running.revised(hosts=running.hosts[:2], stages=moved)) == {0}
    other = plans.plan(tiny("qwen3"), 3)[-1].checkpoint
    reread = (first, second, replace(last, checkpoint=other))
    assert running.shared_stages(running.revised(stages=reread)) == {0, 1}
    for unlike in ({"fingerprint": "new"}, {"fingerprint": ""}, {"stages": ()}):
        assert running.shared_stages(running.revised(**unlike)) == set()

"""A release of Ray or JAX that has dropped a private name is refused at start."""

import asyncio
import pkgutil
import sys
from types import SimpleNamespace

import pytest

from orchestrator.cluster.connection import ray_session
from orchestrator.config.settings import Settings
from workers.errors import ServingError
from workers.runtime.actor import Worker


def drop(monkeypatch, name):
    owner, _, attribute = name.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)


def join_ray():
    async def join():
        async with ray_session(Settings(ray_address="not an address")):
            pass

    asyncio.run(join())


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.node.Node.start_api_server",
        "ray._private.state.available_resources_per_node",
    ],
)
def test_a_name_that_ray_has_dropped_is_reported_before_ray_starts(name, monkeypatch):
    drop(monkeypatch, name)
    with pytest.raises(ServingError, match=rf"ray 2\.\S+ lacks {name}, .* Install 'ray>="):
        join_ray()


def test_so_is_a_whole_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray._private.accelerators.tpu", None)
    with pytest.raises(ServingError, match=r"lacks ray\._private\.accelerators\.tpu\.wait_for"):
        join_ray()


@pytest.mark.parametrize(
    "name", ["jaxlib._jax.make_gloo_tcp_collectives", "jax._src.xla_bridge.make_cpu_client"]
)
def test_a_name_that_jax_has_dropped_is_reported_as_a_worker_starts(name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # Or the worker sets it for good.
    drop(monkeypatch, name)
    with pytest.raises(ServingError, match=rf"jax 0\.\S+ lacks {name}, .* Install 'jax=="):
        Worker().start(SimpleNamespace(environment={}))

"""Starts JAX on this host, and joins the other hosts of the stage."""

from functools import partial

import jax
from jax._src import distributed, xla_bridge
from jax.sharding import Mesh
from jaxlib import _jax

from workers.errors import LayoutError
from workers.loading.global_arrays import stage_mesh
from workers.machine import usable_memory
from workers.messages.startup import HostSetup

_BACKENDS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
_EXTRAS = {"gpu": "cuda", "tpu": "tpu"}


def start_jax(setup: HostSetup) -> Mesh:
    # Naming the platform makes JAX fail without it, where it would fall back to the CPU.
    jax.config.update("jax_platforms", _BACKENDS[setup.platform])
    if setup.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", setup.devices)
        # Handing each program to another thread only adds a wake-up to every step.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if setup.hosts > 1:
        _join_stage(setup)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        if setup.platform == "cpu":
            raise
        raise LayoutError(
            f"JAX cannot use this host's {setup.platform.upper()}: {error}. Install Sliceway with "
            f"the [{_EXTRAS[setup.platform]}] extra on every host, or pass --device cpu."
        ) from error
    if len(devices) != setup.devices * setup.hosts:
        raise LayoutError(
            f"the stage should have {setup.devices * setup.hosts} devices, but JAX finds "
            f"{len(devices)}. Check --tensor-parallel-size and --devices-per-host."
        )
    # JAX lets only process 0 write compiled programs to the cache, but each of our hosts has a
    # cache of its own. Once the backend is up, that is all this number decides.
    distributed.global_state.process_id = 0
    return stage_mesh(devices)


def device_bytes(setup: HostSetup) -> int:
    if setup.platform == "cpu":
        return usable_memory() // (setup.neighbours * setup.devices)
    return min(int(device.memory_stats()["bytes_limit"]) for device in jax.local_devices())


def _join_stage(setup: HostSetup) -> None:
    # JAX's preemption service would take SIGTERM away from Ray.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator_address=setup.coordinator,
        coordinator_bind_address=setup.coordinator,
        num_processes=setup.hosts,
        process_id=setup.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=int(setup.timeout_s),
    )
    if setup.platform == "cpu":
        # Gloo listens on whatever the host's name resolves to, often an address that the other
        # hosts cannot reach. JAX has no public way to give it the right one.
        client = distributed.global_state.client
        assert client is not None
        gloo = _jax.make_gloo_tcp_collectives(client, hostname=setup.address)
        factory = partial(xla_bridge.make_cpu_client, gloo)
        xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)

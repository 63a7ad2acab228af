"""Plans from the real planner, for hosts like this process."""

import jax

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from workers.kernels.cpu import available_instruction_sets
from workers.loading.device_arrays import stage_mesh
from workers.loading.fingerprint import agree
from workers.messages.startup import HostFacts
from workers.runtime.stage import Stage

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_tokens": 256}


def plan(folder, stages=1, width=1, platform="cpu", factory=None, **flags):
    settings = Settings(pipeline_parallel_size=stages, tensor_parallel_size=width, **SMALL | flags)
    native = platform == "cpu" and bool(available_instruction_sets())
    host = HostFacts(pid=0, device_kind=platform, device_bytes=8 << 30, has_native_kernels=native)
    model = inspect_model(str(folder), settings, factory)
    return make_plan(model, settings, platform, [[host]] * stages)


def mesh_of(stage_plan):
    return stage_mesh(jax.devices()[: stage_plan.layout.tp_size])


def fingerprint(plans):
    return agree(plans, [{"host": Stage(each, mesh_of(each), "auto").load()} for each in plans])

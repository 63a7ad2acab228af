"""Asks the real TPU compiler about a plan. It runs in a process of its own, which needs no TPU."""

import importlib.util
import json
import os
import pickle
import subprocess
from collections.abc import Callable, Sequence

from _sliceway import python_command
from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import SliceShape
from workers.errors import ServingError
from workers.messages.startup import CompiledMemory, CompileJob, StagePlan

# For a process that compiles for a TPU without having one.
COMPILER_ENVIRONMENT = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v6e-4",  # Any will do, so long as libtpu need not ask a server.
    "TPU_LOG_DIR": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def compile_stages(
    stages: Sequence[StagePlan], shape: SliceShape, settings: Settings, begin: Callable[[int], None]
) -> list[CompiledMemory]:
    """Each stage's memory. Stages with equal programs compile once, after a call to `begin`."""
    if importlib.util.find_spec("libtpu") is None:
        raise ServingError(
            "--compile needs the TPU compiler: Sliceway's [tpu] extra, on x86-64 Linux"
        )
    if stages[0].layout.tp_size < shape.devices:
        shape = shape.one_of_its_hosts()
    found: dict[object, CompiledMemory] = {}
    memories = []
    for number, stage in enumerate(stages):
        kinds = stage.layout.layer_kinds[stage.layers.start : stage.layers.stop]
        taps = (max(tap - stage.layers.start, -1) for tap in stage.layout.config.taps)
        tapped = tuple(tap for tap in taps if tap < len(kinds))
        if (kind := (stage.is_first, stage.is_last, kinds, tapped)) not in found:
            begin(number)
            found[kind] = _compile(stage, shape, settings)
        memories.append(found[kind])
    return memories


def _compile(stage: StagePlan, shape: SliceShape, settings: Settings) -> CompiledMemory:
    # On a TPU host, the variables that describe its own slice would contradict ours.
    theirs = ("TPU_", "MEGASCALE_", "CLOUD_TPU_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    env |= COMPILER_ENVIRONMENT
    job = pickle.dumps(CompileJob(stage, str(shape), shape.host_sizes, settings.kernels))
    timeout_s = settings.startup_timeout
    command = python_command("workers.runtime.ahead_of_time")
    try:
        done = subprocess.run(command, input=job, env=env, capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise ServingError(f"compiling took over {timeout_s:g} s (--startup-timeout)") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-2000:]
        raise ServingError(f"the TPU compiler failed with exit code {done.returncode}: {cause}")
    return CompiledMemory(**json.loads(done.stdout.splitlines()[-1]))

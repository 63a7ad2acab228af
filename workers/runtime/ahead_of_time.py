"""A program that compiles one stage for a TPU that is not here, and prints its memory as JSON.

It takes a pickled `CompileJob` from the process that started it.
"""

import json
import pickle
import sys
from dataclasses import asdict
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc

from workers.kernels.choice import choose_kernels
from workers.loading.placement import stage_mesh
from workers.messages import CompiledMemory, CompileJob
from workers.runtime.programs import StagePrograms


def programs_for(job: CompileJob) -> StagePrograms:
    topology = get_topology_desc(job.topology, "tpu", chips_per_host_bounds=job.host_sizes)
    return StagePrograms(
        job.plan, stage_mesh(topology.devices), choose_kernels(job.plan.layout, job.kernels)
    )


def measure(programs: StagePrograms) -> CompiledMemory:
    """Compiles the largest size of each program."""
    largest = {lower.__name__: (lower, size) for lower, size in programs.every()}
    try:
        used = {
            name: lower(size).compile().memory_analysis() for name, (lower, size) in largest.items()
        }
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return CompiledMemory(
            refusal=str(error).splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ")
        )

    def working(name: str) -> int:
        memory: Any = used[name]
        # The head's arguments are weights, which the layers' program has counted.
        arguments = 0 if name in ("layers", "head") else memory.argument_size_in_bytes
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return int(arguments + fresh + memory.temp_size_in_bytes)

    every: list[Any] = list(used.values())
    return CompiledMemory(
        argument_bytes=every[0].argument_size_in_bytes,
        donated_bytes=every[0].alias_size_in_bytes,
        scratch_bytes=max(map(working, used)),
        code_bytes=sum(memory.generated_code_size_in_bytes for memory in every),
    )


if __name__ == "__main__":
    print(json.dumps(asdict(measure(programs_for(pickle.load(sys.stdin.buffer))))))

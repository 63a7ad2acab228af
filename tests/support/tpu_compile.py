"""Compiles stages for a TPU topology and prints what the compiler reports, as JSON.

It is a program of its own because libtpu can be set up once in a process.
"""

import json
import os
import sys

folder, topology, accelerator, device_gib, stages = sys.argv[1:]
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE=accelerator,
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    JAX_ENABLE_COMPILATION_CACHE="false",
)


def main():
    from jax.experimental.topologies import get_topology_desc

    from orchestrator.planning.model import inspect_model
    from orchestrator.planning.planner import make_plan
    from orchestrator.settings import Settings
    from workers.kernels.choice import choose_kernels
    from workers.loading.placement import stage_mesh
    from workers.messages import HostFacts
    from workers.runtime.programs import StagePrograms

    mesh = stage_mesh(get_topology_desc(topology, "tpu").devices)
    settings = Settings(pipeline_parallel_size=int(stages), tensor_parallel_size=mesh.size)
    host = HostFacts(0, topology, int(float(device_gib) * 2**30), has_native_kernels=False)
    plan = make_plan(inspect_model(folder, dummy=True), settings, "tpu", [[host]] * int(stages))[-1]
    programs = StagePrograms(plan, mesh, choose_kernels(plan.layout))

    steps = []
    for size in (programs.token_sizes[0], programs.token_sizes[-1]):
        compiled = programs.layers(size).compile()
        text, memory = compiled.as_text(), compiled.memory_analysis()
        steps.append(
            {
                "pallas_calls": text.count('custom_call_target="tpu_custom_call"'),
                "arguments": memory.argument_size_in_bytes,
                "donated": memory.alias_size_in_bytes,
                "temporaries": memory.temp_size_in_bytes,
            }
        )
    for lower in (programs.head, programs.penalize, programs.mask, programs.sample):
        lower(programs.row_sizes[0]).compile()
    weights = plan.layout.weight_bytes(plan.layers)
    print(json.dumps({"pool": programs.pool.nbytes, "weights": weights, "steps": steps}))


main()

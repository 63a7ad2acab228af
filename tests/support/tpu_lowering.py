"""Lowers a stage's programs for a TPU without libtpu. That is all that precedes its compiler.

It runs in a process of its own, in which CPU devices pass for the chips.
"""

import json
import os
import pickle
import subprocess
import sys


def lower_programs(jobs, only=None, device_kind="TPU v6 lite"):
    """[job] -> for each, {program: the StableHLO of its largest size}"""
    command, env = [sys.executable, "-m", __name__], os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        command,
        input=pickle.dumps((jobs, only, device_kind)),
        env=env,
        capture_output=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def _lower(jobs, only, device_kind):
    import jax
    from jax.sharding import AbstractDevice, AbstractMesh, Mesh
    from jax.stages import Traced

    from workers.loading.device_arrays import stage_mesh
    from workers.runtime.stage import Stage

    jax.config.update("jax_num_cpu_devices", max(job.plan.layout.tp_size for job in jobs))
    chip, lower = AbstractDevice(device_kind, 1, "tpu"), Traced.lower
    Traced.lower = lambda traced, **options: lower(traced, lowering_platforms=("tpu",))
    Mesh.abstract_mesh = property(
        lambda mesh: AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=chip
        )
    )
    for job in jobs:
        stage = Stage(job.plan, stage_mesh(jax.devices()[: job.plan.layout.tp_size]), job.kernels)
        largest = {
            prefix + program.__name__: (program, size)
            for prefix, model in zip(("", "draft."), stage.models, strict=False)
            for program, size in model.every()
        }
        yield {
            name: program(size).as_text()
            for name, (program, size) in largest.items()
            if not only or name in only
        }


if __name__ == "__main__":
    print(json.dumps(list(_lower(*pickle.load(sys.stdin.buffer)))))

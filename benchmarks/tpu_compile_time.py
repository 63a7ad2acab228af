"""Times the TPU compiler on the Llama 3 70B shape at 8 and at 80 layers. It needs no TPU.

    .venv/bin/python benchmarks/tpu_compile_time.py [--tpu v5e:4x4] [--tokens 16 2048]

It prints the seconds to trace and compile a step, as a Markdown table.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from orchestrator.config.settings import Settings
from orchestrator.planning.compiling import COMPILER_ENVIRONMENT
from orchestrator.planning.hardware import SliceShape, parse_slice
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from workers.messages.startup import CompileJob, HostFacts

LLAMA_3_70B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "torch_dtype": "bfloat16",
}


def job_for(layers: int, shape: SliceShape) -> CompileJob:
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA_3_70B | {"num_hidden_layers": layers}
        Path(folder, "config.json").write_text(json.dumps(config))
        model = inspect_model(folder, Settings(load_format="dummy"))
    settings = Settings(pipeline_parallel_size=1, tensor_parallel_size=shape.devices)
    host = HostFacts(0, str(shape), shape.generation.device_bytes, has_native_kernels=False)
    (plan,) = make_plan(model, settings, "tpu", [[host]])
    return CompileJob(plan, str(shape), shape.host_sizes, "auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpu", type=parse_slice, default="v5e:4x4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 2048])
    args = parser.parse_args()

    os.environ.update(COMPILER_ENVIRONMENT)  # JAX reads these as it is imported.
    from workers.runtime.ahead_of_time import stage_for

    stage_for(job_for(2, args.tpu)).programs.layers(32).compile()  # This one pays for set-up.
    print("| Tokens | Layers | Seconds | CPU seconds |", "|---|---|---|---|", sep="\n")
    for tokens in args.tokens:
        for layers in (8, 80):
            programs = stage_for(job_for(layers, args.tpu)).programs
            began, used = time.perf_counter(), time.process_time()
            programs.layers(tokens).compile()
            seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - used
            print(f"| {tokens} | {layers} | {seconds:.1f} | {cpu_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()

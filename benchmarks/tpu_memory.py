"""Shows what 8 bits save, in the TPU compiler's own figures. It needs no TPU, and runs nothing.

    .venv/bin/python benchmarks/tpu_memory.py [--tpu v6e:2x2 tpu7x:2x2x1] [--tokens 2048]

It prints MiB on each device, as a Markdown table. The pool holds the same tokens in every row.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from orchestrator.config.settings import Settings
from orchestrator.planning.compiling import COMPILER_ENVIRONMENT
from orchestrator.planning.hardware import SliceShape, parse_slice
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from workers.messages.startup import CompileJob, HostFacts

KV_TOKENS = 131_072
_SHARED = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
    "torch_dtype": "bfloat16",
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
MODELS = {
    # It has 32 KV heads. With 8, each of the 8 devices of a tpu7x host would keep its one in bf16.
    "Llama 2 7B": _SHARED | _LLAMA | {"intermediate_size": 11_008, "num_key_value_heads": 32},
    "Mixtral 8x7B": _SHARED | {"architectures": ["MixtralForCausalLM"]},
}
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def job_for(config: dict[str, Any], shape: SliceShape, flags: dict[str, Any]) -> CompileJob:
    settings = Settings(
        pipeline_parallel_size=1,
        tensor_parallel_size=shape.devices,
        load_format="dummy",
        kv_cache_tokens=KV_TOKENS,
        **flags,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = inspect_model(folder, settings)
    host = HostFacts(0, str(shape), shape.generation.device_bytes, has_native_kernels=False)
    (plan,) = make_plan(model, settings, "tpu", [[host]])
    return CompileJob(plan, str(shape), shape.host_sizes, "auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    slices = [parse_slice("v6e:2x2"), parse_slice("tpu7x:2x2x1")]
    parser.add_argument("--tpu", type=parse_slice, nargs="+", default=slices)
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()

    os.environ.update(COMPILER_ENVIRONMENT)  # JAX reads these as it is imported.
    from workers.runtime.ahead_of_time import stage_for

    print("| Model | TPU | Weights | KV | Arguments less pool | Pool | Scratch |")
    print("|---|---|---|---|---|---|---|")
    for name, config in MODELS.items():
        for shape in args.tpu:
            for label, flags in FORMATS.items():
                job = job_for(config, shape, flags)
                used: Any = stage_for(job).programs.layers(args.tokens).compile().memory_analysis()
                pool = used.alias_size_in_bytes
                sizes = used.argument_size_in_bytes - pool, pool, used.temp_size_in_bytes
                kv = "fp8" if job.plan.layout.sharding.kv_is_fp8 else "bf16"
                cells = name, str(shape), label, kv, *(f"{size / 2**20:,.0f}" for size in sizes)
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

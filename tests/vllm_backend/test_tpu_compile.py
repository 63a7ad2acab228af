"""What the real TPU compiler makes of a vLLM model. Nothing here is run, only compiled."""

import json

import pytest

from orchestrator.planning.hardware import parse_slice
from tests.support.processes import run
from tests.support.tpu_compile import compile_programs, last_stage, needs_compiler
from tests.workers.runtime.test_tpu_compile import collectives, pallas_calls

pytestmark = needs_compiler

GEMMA_2_9B = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "vocab_size": 256_000,
    "hidden_size": 3584,
    "intermediate_size": 14_336,
    "num_hidden_layers": 2,  # Of 42.
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "torch_dtype": "bfloat16",
}


def test_a_stage_compiles_for_v6e_in_the_memory_that_was_planned(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_2_9B))
    flags = ["--tpu", "v6e:2x2", "--max-num-batched-tokens", 128, "--compile", "--json"]
    done = run("plan", tmp_path, "--load-format", "dummy", *flags)
    assert done.returncode == 0, done.stderr
    (stage,) = json.loads(done.stdout)["stages"]
    compiled, kv = stage["compiled"], stage["kv_bytes_per_device"]
    print(stage)
    assert (compiled["refusal"], compiled["donated_bytes"]) == ("", kv)
    assert compiled["argument_bytes"] - kv == pytest.approx(stage["weight_bytes_per_device"], 0.01)
    assert compiled["scratch_bytes"] <= stage["scratch_bytes_per_device"]


def test_xla_adds_no_collective_between_our_blocks(tmp_path):
    job = last_stage(tmp_path, GEMMA_2_9B, parse_slice("v6e:2x2"))
    instructions = compile_programs({16: (job, "layers", 16)})[16].instructions
    # Two in each layer, and the embedding's.
    assert collectives(instructions) == [("all-reduce", [("bf16", (16, 3584))])] * 5
    assert pallas_calls(instructions) == 4  # For each layer, and each wide KV head of a device.

"""Adapters and drafts under the real TPU compiler. Nothing here is run, only compiled."""

import json
import math

import pytest

from orchestrator.planning.hardware import parse_slice
from tests.support.kernels import LLAMA_3_8B
from tests.support.processes import run
from tests.support.tpu_compile import (
    collectives,
    compile_programs,
    last_stage,
    needs_compiler,
    producers,
)
from workers.specs.lora import adapter_arrays

pytestmark = [pytest.mark.slow, needs_compiler]

EAGLE = LLAMA_3_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32_000}
SMALL_LLAMA = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


def folder_of(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def drafted_by(config, tmp_path):
    draft = folder_of(config, tmp_path / "draft")
    return json.dumps({"model": str(draft), "num_speculative_tokens": 3})


def test_adapters_and_an_eagle_head_compile_for_v6e_in_the_planned_memory(tmp_path):
    model = folder_of(LLAMA_3_8B, tmp_path / "model")
    flags = ["--tpu", "v6e:2x2", "--slices", 2, "-pp", 2, "--load-format", "dummy", "--enable-lora"]
    flags += ["--max-num-batched-tokens", 128, "--speculative-config", drafted_by(EAGLE, tmp_path)]
    done = run("plan", model, *flags, "--compile", "--json")
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert [stage["draft_bytes_per_device"] > 0 for stage in stages] == [False, True]
    for stage in stages:
        compiled, kv = stage["compiled"], stage["kv_bytes_per_device"]
        assert (compiled["refusal"], compiled["donated_bytes"]) == ("", kv)
        assert stage["adapter_bytes_per_device"] > 0
        weights = stage["weight_bytes_per_device"]
        assert compiled["argument_bytes"] - kv == pytest.approx(weights, rel=0.01)
        assert compiled["scratch_bytes"] <= stage["scratch_bytes_per_device"]


def test_adapters_add_no_collective_and_nothing_large_is_copied(tmp_path):
    flags = {"enable_lora": True, "speculative_config": drafted_by(SMALL_LLAMA, tmp_path)}
    job = last_stage(tmp_path, LLAMA_3_8B, parse_slice("v6e:2x2"), **flags)
    programs = compile_programs({name: (job, name, 16) for name in ("layers", "draft.layers")})
    for program, plan in zip(programs.values(), (job.plan, job.plan.draft), strict=True):
        hidden_sum = ("all-reduce", [("bf16", (16, plan.layout.config.hidden_size))])
        assert collectives(program.instructions) == [hidden_sum] * 3
        matrices = [a for a in plan.layout.arrays(plan.layers).values() if a.dtype == "bfloat16"]
        assert [i.name for i in producers(program, {math.prod(a.shape) for a in matrices})] == []
    slots = adapter_arrays(job.plan.layout, job.plan.layers, 4, 16).values()
    assert programs["layers"].temporaries < sum(array.nbytes for array in slots) / 20

"""The command itself, with real Ray and the real TPU compiler."""

import importlib.util
import json

import pytest

from tests.support.clients import assert_matches_reference
from tests.support.processes import run
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import JOBS, LONG_CONTEXT, ROOMY, recovered, run_streams, strike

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


def test_streams_on_a_stage_that_spans_hosts_outlive_a_killed_worker(tiny, tmp_path):
    folder, jobs = tiny("gemma3_text", **LONG_CONTEXT), [j | {"max_tokens": 60} for j in JOBS[:4]]
    flags = ["-pp", 2, "-tp", 2, "--devices-per-host", 1, *ROOMY]
    with ray_cluster(tmp_path, nodes=4) as cluster, cluster.serve(folder, *flags) as server:
        status, client = server.ready(), server.client
        assert len({worker.node for worker in status.workers}) == 4
        assert_matches_reference(client, folder)
        undisturbed = run_streams(client, jobs=jobs)
        assert run_streams(client, lambda: strike(status, 1), jobs) == undisturbed
        assert recovered(client, status)[1] == {1}


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="libtpu is not built here")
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

"""The families that need many hosts, against transformers.

One prompt is beyond every window and `index_topk`, and is cut into several chunks.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import transformers

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.adapters import ATTENTION, assert_batch_matches
from tests.support.checkpoints import FRONTIER, copy_of, edit_json
from tests.support.fp8 import in_fp8, write_fp8
from tests.support.frontier import write_wrapper
from tests.support.local import LocalPipeline
from tests.support.plans import fingerprint, plan
from workers.errors import CheckpointError
from workers.messages.steps import Sampling

pytestmark = pytest.mark.usefixtures("quick_compiles")
slow = pytest.mark.slow

# Between them, these have every block.
BLOCKS = ["glm_moe_dsa", "minimax_m2", "qwen3_next", "gemma4_text"]
ON_TPU = {"platform": "tpu", "kernels": "jax"}


@pytest.mark.parametrize("name", FRONTIER)
def test_three_stages_match(tiny, name):
    LocalPipeline(tiny(name), 3).assert_matches_reference()


@slow
@pytest.mark.parametrize("name", FRONTIER)
def test_one_stage_of_two_devices_matches_in_small_chunks(tiny, name):
    LocalPipeline(tiny(name), 1, 2, max_num_batched_tokens=5).assert_matches_reference()


@slow
@pytest.mark.parametrize("name", [name for name in FRONTIER if name != "qwen3_5_text"])
def test_two_stages_with_whole_experts_match(tiny, name):
    width = 4 if name in (*BLOCKS, "qwen3_5_moe_text") else 2  # More devices than KV heads.
    LocalPipeline(tiny(name), 2, width, enable_expert_parallel=True).assert_matches_reference()


@slow
@pytest.mark.parametrize("name", [*BLOCKS, "deepseek_v3"])
def test_plain_kernels_match_on_a_tpus_arrays_under_scan(tiny, name):
    pipeline = LocalPipeline(
        tiny(name, **{"mlp_only_layers": []} if "qwen" in name else {}), **ON_TPU
    )
    assert pipeline.plans[0].layout.layer_groups(range(4))[-1].repeats > 1
    pipeline.assert_matches_reference()


def test_choices_cross_stages_only_where_a_later_layer_shares_them(tiny):
    pipeline = LocalPipeline(tiny("glm_moe_dsa", indexer_types=["full", "shared"] * 2), 4)
    carried = ["choices" in runner.programs.network.carried for runner in pipeline.runners]
    assert carried == [False, True, False, True]
    pipeline.assert_matches_reference()


@slow
@pytest.mark.parametrize("kernels", ["auto", "jax"])
def test_a_context_of_several_trips_through_the_index_and_the_latents(tiny, kernels):
    folder = tiny("deepseek_v32", index_topk=300, max_position_embeddings=2048, num_hidden_layers=2)
    pipeline = LocalPipeline(
        folder, kv_cache_tokens=1200, max_num_batched_tokens=64, kernels=kernels
    )
    (prompt,) = reference.prompts([1100])
    (answer,) = pipeline.run([Request(prompt, Sampling(logprobs=0), 6)])
    expected = reference.logprobs(folder, prompt, answer.token_ids)
    assert answer.token_ids == expected.argmax(axis=1).tolist()
    found = [each.logprob for each in answer.logprobs]
    np.testing.assert_allclose(found, expected.max(axis=1), atol=1e-3)


# As published


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_moe_text", {}),
        pytest.param("qwen3_5_text", {"tie_word_embeddings": True}, marks=slow),
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    ],
    ids=str,
)
def test_a_wrapper_with_a_vision_tower_matches(tmp_path, name, changes):
    LocalPipeline(write_wrapper(tmp_path, name, **changes), 2).assert_matches_reference()


@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m2", "qwen3_next", "gemma4_text"])
def test_stacked_experts_from_a_state_dict_have_the_files_fingerprint(tiny, name):
    def weights():
        return transformers.AutoModelForCausalLM.from_pretrained(tiny(name)).state_dict()

    assert fingerprint(plan(tiny(name), factory=weights)) == fingerprint(plan(tiny(name)))


def test_kimis_config_with_its_older_keys_gives_deepseeks_model(tiny, tmp_path):
    folder = copy_of(tiny("deepseek_v3"), tmp_path)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    older = {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type")} | rope,
    }
    remote = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_json(
        folder / "config.json", ["rope_parameters"], model_type="kimi_k2", auto_map=remote, **older
    )
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('this was run')")
    assert plan(folder)[0].layout.config == plan(tiny("deepseek_v3"))[0].layout.config


def test_gemma_4s_older_keys_give_the_same_model(tiny, tmp_path):
    folder = copy_of(tiny("gemma4_text"), tmp_path)
    older = {"global_head_dim": 40, "num_global_key_value_heads": 1}
    edit_json(folder / "config.json", ["per_layer_config"], **older)
    assert plan(folder)[0].layout.config == plan(tiny("gemma4_text"))[0].layout.config


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("deepseek_v32", 1),  # Its 56 rows of latents and keys end in half a block.
        *(pytest.param(name, 2, marks=slow) for name in (*BLOCKS, "qwen3_5_moe_text")),
    ],
)
def test_blocks_of_fp8_match(tiny, tmp_path, name, width):
    narrow, wide = write_fp8(tiny(name), tmp_path, "small blocks", in_fp8)
    LocalPipeline(narrow, 1, width, dtype="float32").assert_matches_reference(wide)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v32", "q_lora_rank", None),
        ("glm_moe_dsa", "indexer_types", ["shared", "full"] * 2),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("minimax_m2", "attn_type_list", [1, 0, 1, 0]),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 4),
        ("qwen3_5_text", "attn_output_gate", False),
        ("gemma4_text", "hidden_size_per_layer_input", 256),
        ("gemma4_text", "num_kv_shared_layers", 2),
        ("gemma4_text", "use_bidirectional_attention", "all"),
    ],
)
def test_an_option_that_would_be_run_wrongly_is_refused_by_name(tiny, tmp_path, name, key, value):
    folder = copy_of(tiny(name), tmp_path)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(CheckpointError, match=key):
        plan(folder, model_impl="flax")


# With adapters. test_quantized.py has these blocks in 8 bits.


@slow
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("glm_moe_dsa", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b", "wk"]),
        ("minimax_m2", ATTENTION),
        ("qwen3_next", [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("gemma4_text", ATTENTION),
    ],
)
def test_attention_adapters_match_peft(tiny, lora, name, modules):
    adapter = lora(tiny(name), target_modules=modules)
    assert_batch_matches(LocalPipeline(tiny(name), 1, 2, enable_lora=True), [adapter])


def test_an_adapter_on_the_latents_expansion_is_refused_by_name(tiny, lora):
    adapter = lora(tiny("deepseek_v3"), target_modules=["kv_b_proj"])
    with pytest.raises(CheckpointError, match=r"take no adapter.*layers\.0\.self_attn\.kv_b_proj"):
        LocalPipeline(tiny("deepseek_v3"), enable_lora=True).adapter(adapter)


# Caches


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in ("deepseek_v3", "qwen3_5_text", "gemma4_text")),
        pytest.param("glm_moe_dsa", {}, marks=slow),
        pytest.param("mistral", {}, marks=slow),
        pytest.param("qwen3_5_text", {"kernels": "jax", "max_num_batched_tokens": 128}, marks=slow),
    ],
    ids=str,
)
def test_a_cache_serves_the_next_turn_and_survives_preemption(tiny, name, flags):
    pipeline, chat = LocalPipeline(tiny(name), 2, **flags), []
    for question in reference.prompts((70, 9, 30)):
        request = Request([*chat, *question], Sampling(logprobs=0), 20)
        (answer,) = pipeline.run([request])
        expected = reference.logprobs(tiny(name), [*chat, *question], answer.token_ids)
        found = [each.logprob for each in answer.logprobs]
        np.testing.assert_allclose(found, expected.max(axis=1), atol=1e-3)
        assert len(chat) - request.num_cached_tokens <= 16
        chat = request.token_ids.tolist()

    limits = pipeline.plans[0].limits
    pipeline.restart(replace(limits, num_pages=6, window_pages=min(limits.window_pages, 3)))
    two = reference.prompts((30, 31))
    answers = pipeline.run([Request(prompt, Sampling(), 40) for prompt in two])
    assert [a.token_ids for a in answers] == [reference.greedy(tiny(name), p, 40) for p in two]
    manager = pipeline.scheduler.kv_cache
    assert pipeline.scheduler.preemptions
    assert not any(pool.num_used for pool in manager.pools)
    assert not (manager.states and manager.states.slots.num_used)

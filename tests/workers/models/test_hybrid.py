"""Qwen4Exp against transformers. Every case is a batch, with prompts beyond the index's budget."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.adapters import assert_batch_matches
from tests.support.checkpoints import copy_of, edit_json
from tests.support.fp8 import write_fp8
from tests.support.hybrid import as_released, assert_matches, prompts, with_narrow_table
from tests.support.local import LocalPipeline
from tests.support.plans import plan
from tests.support.spec_decode import FEW_TOKENS, speculating
from workers.messages.steps import Sampling

pytestmark = pytest.mark.usefixtures("quick_compiles")

DISK = {"table_placement": "disk", "kv_cache_tokens": 512}
FEW = DISK | {"max_num_batched_tokens": 8}
TWO_TABLES = {"ple_layer_ids": [2, 4]}


@pytest.fixture(scope="module")
def pipeline(tiny):
    return LocalPipeline(tiny("qwen4_exp"), **DISK | {"max_num_batched_tokens": 160})


@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 16, 65, 160])
def test_any_size_of_prefill_chunk(pipeline, tokens):
    limits = pipeline.plans[0].limits
    pipeline.restart(replace(limits, max_num_batched_tokens=tokens, max_num_seqs=min(tokens, 4)))
    assert_matches(pipeline)


def test_after_preemption_and_in_a_used_slot(pipeline):
    pipeline.restart(replace(pipeline.plans[0].limits, num_pages=6))
    two = reference.prompts((30, 31))
    answers = pipeline.run([Request(prompt, Sampling(), 40) for prompt in two])
    assert pipeline.scheduler.preemptions
    assert [a.token_ids for a in answers] == [reference.greedy(pipeline.folder, p, 40) for p in two]
    assert sorted(pipeline.scheduler.kv_cache.free_slots) == [0, 1, 2, 3]


def test_a_prefix_comes_from_the_cache_with_all_its_states(pipeline):
    pipeline.restart()
    first, second = (Request(prompts()[3], Sampling(logprobs=0), 4) for _ in range(2))
    (fresh,), (cached,) = pipeline.run([first]), pipeline.run([second])
    assert second.num_cached_tokens == 128
    expected = reference.logprobs(pipeline.folder, prompts()[3], fresh.token_ids).max(axis=1)
    np.testing.assert_allclose([each.logprob for each in cached.logprobs], expected, atol=1e-3)


def test_qwen4moe_is_another_name_for_it(tiny, tmp_path):
    folder = copy_of(tiny("qwen4_exp"), tmp_path)
    edit_json(
        folder / "config.json", architectures=["Qwen4MoeForCausalLM"], model_type="qwen4_moe_text"
    )
    assert plan(folder)[0].layout.config.layers == plan(tiny("qwen4_exp"))[0].layout.config.layers


def test_two_stages_with_an_fp8_table_and_fused_experts(tiny, tmp_path):
    narrow, wide = with_narrow_table(tiny("qwen4_exp"), tmp_path, torch.float8_e4m3fn)
    folder = as_released(narrow, tmp_path / "released")
    pipeline = LocalPipeline(folder, 2, dtype="float32", **FEW | speculating())
    assert pipeline.plans[0].limits.max_draft_tokens == 3
    assert_matches(pipeline, wide)
    (answer,) = pipeline.run([Request(prompts()[1], Sampling(logit_bias=FEW_TOKENS), 40)])
    bias = tuple(((token,), amount) for token, amount in FEW_TOKENS)
    assert answer.token_ids == reference.greedy(wide, prompts()[1], 40, sequence_bias=bias)
    assert 0 < 40 - answer.steps < answer.num_drafted


def test_three_stages_with_tables_on_later_ones(tiny, tmp_path):
    narrow, wide = with_narrow_table(tiny("qwen4_exp", **TWO_TABLES), tmp_path, torch.bfloat16)
    pipeline = LocalPipeline(narrow, 3, dtype="float32", **FEW)
    assert 3 in pipeline.plans[2].layers
    assert_matches(pipeline, wide)


@pytest.mark.parametrize(
    ("width", "flags"),
    [
        (2, {}),
        pytest.param(
            4, {"table_placement": "device", "enable_expert_parallel": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_wider_stages(tiny, width, flags):
    assert_matches(LocalPipeline(tiny("qwen4_exp"), 1, width, **FEW | flags))


@pytest.mark.slow
def test_a_tpus_arrays_under_scan_with_tables_on_the_devices(tiny):
    kinds = ["linear_attention", "indexed_attention"] * 3
    options = {"attention_bias": True, "tie_word_embeddings": True, "output_gate_type": None}
    folder = tiny(
        "qwen4_exp", num_hidden_layers=6, layer_types=kinds, ple_layer_ids=[1, 3, 5], **options
    )
    flags = FEW | {"platform": "tpu", "kernels": "jax", "table_placement": "auto"}
    pipeline = LocalPipeline(folder, 1, 2, **flags)
    layout = pipeline.plans[0].layout
    assert (layout.tables_on_disk, layout.layer_groups(range(6))) == (False, [(0, 2, 3)])
    assert_matches(pipeline)


@pytest.mark.slow
def test_a_context_of_several_trips_through_the_index(tiny):
    """One block is one token, and more of them are picked than a trip reads."""
    folder = tiny("qwen4_exp", indexer_compress_ratio=1, indexer_budget=300)
    pipeline = LocalPipeline(folder, kv_cache_tokens=1200, max_num_batched_tokens=64)
    (prompt,) = reference.prompts([1100])
    (answer,) = pipeline.run([Request(prompt, Sampling(logprobs=0), 6)])
    assert answer.token_ids == reference.greedy(folder, prompt, 6)
    expected = reference.logprobs(folder, prompt, answer.token_ids).max(axis=1)
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected, atol=1e-3)


@pytest.mark.slow
def test_a_checkpoint_in_fp8_with_stacked_scales(tiny, tmp_path):
    def chosen(name):
        return name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))

    narrow, wide = write_fp8(tiny("qwen4_exp"), tmp_path, "small blocks", chosen)
    folder = as_released(narrow, tmp_path / "released")
    assert_matches(LocalPipeline(folder, 1, 2, dtype="float32", **FEW), wide)


@pytest.mark.slow
def test_adapters(tiny, lora):
    names = ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj", "o_proj", "key_proj", "lm_head"]
    adapter = lora(tiny("qwen4_exp"), target_modules=[*names, "input_mix_weight_up"])
    assert_batch_matches(LocalPipeline(tiny("qwen4_exp"), 1, 2, enable_lora=True, **FEW), [adapter])


@pytest.mark.slow
def test_narrow_weights_and_caches_stay_close(tiny):
    folder, flags = tiny("qwen4_exp"), {"quantization": "int8", "kv_cache_dtype": "fp8"}
    pipeline, prompt = LocalPipeline(folder, dtype="bfloat16", **FEW, **flags), prompts()[3]
    request = Request(prompt, Sampling(), 1, prompt_logprobs=0)
    pipeline.run([request])
    expected = reference.logprobs(folder, prompt[:1], prompt[1:])[
        range(len(prompt) - 1), prompt[1:]
    ]
    errors = np.abs([each.logprob for each in request.scores] - expected)
    assert np.median(errors) < expected.std() / 10

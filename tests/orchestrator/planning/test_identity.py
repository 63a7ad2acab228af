"""A stream resumes only where the hash of the model's config is the same. These are b43e60b's."""

import json

import pytest

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model

SIZES = {"vocab_size": 320, "hidden_size": 96, "intermediate_size": 150, "num_hidden_layers": 4}
SIZES |= {
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 2,
    "attention_bias": True,
}
INDEX = {"indexer_n_heads": 4, "indexer_head_dim": 8, "indexer_budget": 16}
INDEX |= {"indexer_compress_ratio": 4, "ngram_vocab_size_base": 1000}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
MODELS = [
    ("Llama", FP8 | {"mlp_bias": True}, None, "ab068f0e4a59"),
    ("Mistral", {}, "int8_w8a8", "b15bb121212a"),
    ("Qwen2", {"use_sliding_window": True, "max_window_layers": 3}, None, "25a0fd1c3720"),
    ("Qwen3", {"tie_word_embeddings": True}, None, "0f299af6bd2c"),
    ("Mixtral", {}, None, "3fda6eaec62f"),
    ("Qwen3Moe", {}, None, "bf647cbf06e7"),
    ("Qwen3Moe", {"mlp_only_layers": [0]}, None, "98c068d5aae3"),
    ("GraniteMoe", {"logits_scaling": 6}, None, "1a8ed22eb585"),
    ("Qwen4Exp", INDEX | {"ple_layer_ids": [2], "eos_token_id": 5}, None, "1a9784ef36bc"),
]


def digest(folder, family, keys, quantization=None):
    config = SIZES | keys | {"architectures": [f"{family}ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(load_format="dummy", quantization=quantization)
    return inspect_model(str(folder), settings).config_digest[:12]


@pytest.mark.parametrize(("family", "keys", "quantization", "released"), MODELS)
def test_a_released_family_keeps_its_hash(tmp_path, family, keys, quantization, released):
    assert digest(tmp_path, family, keys, quantization) == released


def test_a_later_familys_hash_follows_its_options_and_not_its_draft(tiny):
    def of(speculation=None, **changes):
        settings = Settings(load_format="dummy", speculative_config=speculation)
        return inspect_model(str(tiny("deepseek_v3", **changes)), settings).config_digest

    assert of() == of('{"method": "mtp", "num_speculative_tokens": 1}')
    assert len({of(), of(topk_group=3), of(rope_interleave=False)}) == 3


def test_options_that_came_later_count_too(tmp_path):
    pattern = {"sliding_window_pattern": 2, "head_dim": 4}
    changes = [
        {},
        {"rope_theta": 5e5},
        {"rope_local_base_freq": 5e3},
        {"hidden_activation": "silu"},
    ]
    assert len({digest(tmp_path, "Gemma3", pattern | change) for change in changes}) == len(changes)

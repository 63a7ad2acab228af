"""What a checkpoint's generation_config.json decides."""

import json

import pytest

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from workers.errors import CheckpointError

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": 2,
}
# What the first release gives for it, with a temperature of 0.6.
RELEASED_DIGEST = "b72cd39109430934f3b268842b25ffac"


def inspected(folder, **generation):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return inspect_model(str(folder), Settings(load_format="dummy"))


def test_penalties_and_max_new_tokens_are_read(tmp_path):
    given = {"presence_penalty": 1.5, "frequency_penalty": -0.25, "max_new_tokens": 7}
    defaults = inspected(tmp_path, **given).defaults
    assert {key: getattr(defaults, key) for key in given} == given


@pytest.mark.parametrize(
    "key, value",
    [
        ("presence_penalty", 2.5),
        ("frequency_penalty", -3),
        ("max_new_tokens", 0),
        ("top_k", 2.5),
        ("temperature", float("inf")),
    ],
)
def test_a_default_that_no_request_may_ask_for_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=f"generation_config.json.*{key}"):
        inspected(tmp_path, **{key: value})


def test_numbers_may_be_written_with_a_point_or_as_text(tmp_path):
    defaults = inspected(tmp_path, eos_token_id=[2.0, "3"], top_k=20.0, temperature="0.6").defaults
    assert (defaults.eos_ids, defaults.top_k, defaults.temperature) == ([2, 3], 20, 0.6)


def test_the_digest_changes_only_with_keys_that_change_the_tokens(tmp_path):
    def digest(**more):
        return inspected(tmp_path, temperature=0.6, **more).config_digest

    assert digest() == digest(presence_penalty=0, max_new_tokens=7) == RELEASED_DIGEST
    assert len({digest(), digest(presence_penalty=1), digest(frequency_penalty=1)}) == 3

"""How the configs of EAGLE-3 heads are read. tests/vllm_backend has their numbers."""

import pytest

from workers.errors import CheckpointError
from workers.specs.architectures import translate_config
from workers.specs.eagle import translate_eagle

LAYER = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TARGET = translate_config(LAYER | {"num_hidden_layers": 94})
IDS = "eagle_aux_hidden_state_layer_ids"
MODELOPT = {"use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention"]}


@pytest.mark.parametrize(
    ("keys", "taps", "alternative"),
    [
        ({}, (2, 47, 91), None),
        ({"eagle_config": {IDS: [1, 46, 90]}}, (2, 47, 91), None),
        ({"eagle_config": {IDS: [1, 30, 60]}, IDS: [1, 30, 60]}, (2, 31, 61), None),
        ({"eagle_config": {IDS: [2, 47, 91]}}, (2, 47, 91), None),
        ({"eagle_config": {IDS: [60, 80, 94]}}, (60, 80, 94), None),
        ({"eagle_config": {IDS: [24, 30, 36], **MODELOPT}}, (24, 30, 36), None),
        ({"transformer_layer_config": LAYER, IDS: [1, 30, 60]}, (1, 30, 60), None),
        ({"eagle_config": {IDS: [5, 30, 60]}, IDS: [6, 31, 61]}, (6, 31, 61), None),
        ({"eagle_config": {IDS: [5, 30, 60]}}, (6, 31, 61), [5, 30, 60]),
        ({"eagle_config": {IDS: [2, 30, 60]}}, (2, 30, 60), [3, 31, 61]),
        ({"eagle_config": {IDS: [1, 46, 90], **MODELOPT}}, (1, 46, 90), [2, 47, 91]),
        ({"transformer_layer_config": LAYER, IDS: [1, 46, 90]}, (1, 46, 90), [2, 47, 91]),
    ],
)
def test_layer_ids_are_counted_as_the_heads_trainer_does(caplog, keys, taps, alternative):
    assert translate_eagle(LAYER | keys, (), TARGET).eagle.taps == taps
    if alternative is None:
        assert not caplog.records
    else:
        assert f"top level of its config.json, as {alternative}" in caplog.text


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        (WINDOW, 9),
        (WINDOW | {"model_type": "qwen2", "use_sliding_window": True}, 9),
        (WINDOW | {"model_type": "qwen3"}, 9),
        (WINDOW | {"model_type": "qwen3", "use_sliding_window": False}, None),
        (WINDOW | {"layer_types": ["full_attention"]}, None),
        ({"sliding_window": 9}, None),  # Copied from the target, and not used in training.
    ],
)
def test_a_head_has_the_window_of_its_layer(keys, window):
    head = translate_eagle({"transformer_layer_config": LAYER | keys}, (), TARGET)
    assert [layer.mixer.window for layer in head.layers] == [window]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_tensors_say_whether_the_layer_has_biases_and_norms(model_type, has_bias):
    names = ["midlayer.self_attn.q_proj.weight", *["midlayer.self_attn.q_proj.bias"] * has_bias]
    head = translate_eagle(LAYER | {"model_type": model_type}, names, TARGET)
    own = head.layers[0].mixer
    assert (own.qkv_bias, own.out_bias, own.qk_norm) == (has_bias, False, False)


def test_another_type_of_layer_is_refused_by_name():
    with pytest.raises(CheckpointError, match="of type 'kimi_k2', not llama, qwen2, qwen3"):
        translate_eagle(LAYER | {"model_type": "kimi_k2"}, (), TARGET)

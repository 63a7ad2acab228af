"""What cannot be served as PEFT would run it is refused by name."""

import json

import pytest
import torch

from orchestrator.planning.model import inspect_model
from tests.support.checkpoints import copy_of, edit_json, edit_tensors
from workers.errors import CheckpointError
from workers.loading.adapters import read_adapter

QUERIES = {"target_modules": ["q_proj"]}
FIRST = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def read(folder, base, max_rank=16):
    model = inspect_model(str(base))
    return read_adapter(str(folder), model.config, "float32", max_rank, model.checkpoint)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"vocab_size": 210}, "added vocabulary"),
        ({"vocab_size": 210, "target_modules": ["embed_tokens"]}, "added vocabulary"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"r": 17}, "has rank 17, over --max-lora-rank 16"),
        ({"rank_pattern": {"3.self_attn.q_proj": 32}}, r"layers\.3\.self_attn\.q_proj has rank 32"),
    ],
    ids=str,
)
def test_what_peft_can_write(tiny, lora, config, message):
    with pytest.raises(CheckpointError, match=message):
        read(lora(tiny(), **QUERIES | config), tiny())


def test_another_base_model(tiny, lora):
    with pytest.raises(CheckpointError, match=r"is \[240, 8\], not \[72, 8\].*another base model"):
        read(lora(tiny("qwen3"), **QUERIES), tiny())
    with pytest.raises(CheckpointError, match=r"lacks.*layers\.3\.self_attn.*another base model"):
        read(lora(tiny(), **QUERIES), tiny(num_hidden_layers=3))
    with pytest.raises(CheckpointError, match=r"experts, routers.*mlp\.up_proj"):
        read(lora(tiny(), target_modules=["up_proj"]), tiny("mixtral"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(FIRST), "lacks the A matrix"),
        (lambda tensors: tensors[FIRST].fill_(torch.nan), "NaN"),
        (lambda tensors: tensors.update(extra=torch.ones(2)), "other tensors beside LoRA's: extra"),
        (lambda tensors: tensors.clear(), "no LoRA tensors"),
    ],
)
def test_damaged_tensors(tiny, lora, tmp_path, change, message):
    folder = copy_of(lora(tiny(), **QUERIES), tmp_path)
    edit_tensors(folder / "adapter_model.safetensors", change)
    with pytest.raises(CheckpointError, match=message):
        read(folder, tiny())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 4}, "the rank in adapter_config.json is another"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"alpha_pattern": {"(": 1}}, r"the pattern '\('"),
        ({"lora_alpha": "big"}, "lora_alpha"),
    ],
)
def test_damaged_config(tiny, lora, tmp_path, change, message):
    folder = copy_of(lora(tiny(), **QUERIES), tmp_path)
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        read(folder, tiny())


@pytest.mark.parametrize("table", ["model.embed_tokens", "lm_head"])
def test_a_saved_table_must_be_the_models_own(tiny, lora, tmp_path, table):
    folder = copy_of(lora(tiny(), "everything"), tmp_path)
    file, name = folder / "adapter_model.safetensors", f"base_model.model.{table}.base_layer.weight"
    edit_tensors(file, lambda tensors: tensors.update({name: tensors[name].bfloat16()}))
    assert read(folder, tiny()).rank == 16
    edit_tensors(file, lambda tensors: tensors[name][-1].zero_())
    with pytest.raises(CheckpointError, match=f"differs from the model's {table}.weight"):
        read(folder, tiny())


def test_the_digest_follows_the_content_and_not_the_place(tiny, lora, tmp_path):
    original = lora(tiny(), **QUERIES)
    folder = copy_of(original, tmp_path)
    assert read(folder, tiny()).digest == read(original, tiny()).digest
    saved = json.loads((folder / "adapter_config.json").read_text())
    respelled = {
        "peft_type": "lora",
        "r": float(saved["r"]),
        "lora_alpha": str(saved["lora_alpha"]),
    }
    edit_json(folder / "adapter_config.json", **respelled)
    assert read(folder, tiny()).digest == read(original, tiny()).digest
    edit_json(folder / "adapter_config.json", lora_alpha=9)
    assert read(folder, tiny()).digest != read(original, tiny()).digest
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        read(folder, tiny())

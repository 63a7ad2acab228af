"""Tiny random Qwen4Exp checkpoints, written by transformers, and other forms of them."""

import json
import re
import shutil

import torch
import transformers

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.checkpoints import edit_tensors
from workers.messages.steps import Sampling

EOS = 2
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
CONFIG = {
    "vocab_size": 203,
    "hidden_size": 40,
    "num_hidden_layers": 4,
    "layer_types": [
        "linear_attention",
        "linear_attention",
        "indexed_attention",
        "linear_attention",
    ],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 2048,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "output_gate_type": "sigmoid",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 21,
    "hc_count": 3,
    "hc_lowrank": 7,
    "ple_layer_ids": [2],
    "ple_embed_dim": 36,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 11,  # In the order of their names, shard 10 would come before shard 2.
    # With few heads, scores of zero tie, and the reference disagrees with itself.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "initializer_range": 0.15,
    "eos_token_id": EOS,
}


def write_hybrid(folder, **changes):
    torch.manual_seed(0)
    model = transformers.Qwen4ExpForCausalLM(transformers.Qwen4ExpTextConfig(**CONFIG | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As it starts, most heads would forget all at once.
                parameter.uniform_(-5, 0)
            elif parameter.ndim == 1 or "conv1d" in name:
                parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def _changed(folder, destination, change):
    shutil.copytree(folder, destination)
    edit_tensors(destination / "model.safetensors", change)
    return destination


def with_narrow_table(folder, destination, dtype):
    """The checkpoint with its table in that dtype, and a float32 twin with the same values."""
    scale = torch.tensor([1 / 500 if dtype == torch.float8_e4m3fn else 1.0])

    def narrow(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(dtype)
            if dtype == torch.float8_e4m3fn:
                tensors[name.partition(".shard_")[0] + ".weight_scale"] = scale.clone()

    def widen(tensors):
        for name in list(tensors):
            if ".shard_" in name:
                tensors[name] = tensors[name].float() * scale
            elif name.endswith("ngram_embedding.weight_scale"):
                del tensors[name]

    first = _changed(folder, destination / "narrow", narrow)
    return first, _changed(first, destination / "wide", widen)


def as_released(folder, destination):
    """With fused experts, a vision tower and a head for drafting, and the text model nested."""

    def change(tensors):
        for name in [name for name in tensors if re.search(r"experts\.0\.down_proj\.", name)]:
            module, _, leaf = name.partition(".0.down_proj.weight")
            gate, up, down = (
                torch.stack(
                    [tensors.pop(f"{module}.{n}.{kind}_proj.weight{leaf}") for n in experts]
                )
                for kind in ("gate", "up", "down")
            )
            tensors[f"{module}.gate_up_proj{leaf}"] = torch.cat([gate, up], dim=1)
            tensors[f"{module}.down_proj{leaf}"] = down
        for name in list(tensors):
            tensors[re.sub(r"^model\.", "model.language_model.", name)] = tensors.pop(name)
        tensors |= {"model.visual.merger.weight": torch.ones(2), "mtp.norm.weight": torch.ones(2)}

    text = json.loads((folder / "config.json").read_text())
    experts = range(text["num_experts"])
    outer = {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp"}
    outer["quantization_config"] = text.pop("quantization_config", None)
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    _changed(folder, destination, change)
    (destination / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    return destination


def prompts():
    """The last two are beyond the index's budget, and have ends of text in awkward places."""
    short, page, long, longer = reference.prompts((1, 16, 45, 150))
    for place in (0, 15, 16, 20, 22, 31, 44):
        long[place] = longer[place + 48] = EOS
    return [short, page, long, longer]


def assert_matches(pipeline, folder=None):
    requests = [Request(p, Sampling(logprobs=5), reference.NEW_TOKENS) for p in prompts()]
    for prompt, answer in zip(prompts(), pipeline.run(requests), strict=True):
        reported = [
            (own.logprob, list(zip(own.top_ids, own.top_logprobs, strict=True)))
            for own in answer.logprobs
        ]
        reference.assert_matches(folder or pipeline.folder, prompt, answer.token_ids, reported)


# The sizes of the released model, as far as they are published; the others are plausible.
FULL_SIZE = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_convert": ["ngram_embedding"],
    },
    "text_config": {
        "num_hidden_layers": 48,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "max_position_embeddings": 262_144,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "eos_token_id": 248_044,
    },
}

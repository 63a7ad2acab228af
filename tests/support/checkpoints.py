"""Checkpoints for tests: one real model, and tiny random ones written by transformers."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"

# Sizes that divide by neither the tensor widths nor the kernels' tiles.
_SHARED = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 11, "num_attention_heads": 6, "num_key_value_heads": 1},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 19,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
    },
    "gemma3_text": {
        "head_dim": 24,
        "query_pre_attn_scalar": 17,
        "sliding_window": 11,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
        },
        "tie_word_embeddings": False,  # Tied, a random one repeats its last token for ever.
    },
    "qwen3": {"head_dim": 40, "num_attention_heads": 6, "num_key_value_heads": 3},
}
MIXTURES = {
    "mixtral": {"num_local_experts": 5, "intermediate_size": 53},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 37,
        "mlp_only_layers": [3],
    },
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 4,
        "intermediate_size": 48,
        "tie_word_embeddings": True,
        "embedding_multiplier": 0.7,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.7,
    },
}
_WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"] * 2}
_NO_GROUPS = {"num_key_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 37}
# Those that only vLLM has.
BORROWED = {
    "cohere": {"logit_scale": 0.7},
    "gemma2": {
        **_WINDOWS,
        "head_dim": 24,
        "query_pre_attn_scalar": 17,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
    },
    "glm4_moe": {
        **_EXPERTS,
        "head_dim": 24,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    },
    "gpt2": {"n_inner": 101},
    "gpt_neox": {**_NO_GROUPS, "hidden_size": 96},
    "granite": {"attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.7},
    "olmo2": {},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    "opt": {**_NO_GROUPS, "ffn_dim": 101, "word_embed_proj_dim": 40, "init_std": 0.15},
    "phi": {"hidden_size": 96},
    "phi3": {"sliding_window": 11, "pad_token_id": 0},
    "qwen2_moe": {**_EXPERTS, "num_experts": 6, "shared_expert_intermediate_size": 53},
    "starcoder2": {"sliding_window": 11},
}


def fetch(name):
    return Path(
        snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
        )
    )


def write_tiny(folder, architecture, stored=torch.float32, shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, **_SHARED | (ARCHITECTURES | MIXTURES | BORROWED)[architecture] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms start as ones and biases as zeros, which would hide that one is left out.
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def with_tokenizer(folder, source, destination):
    """A copy of a checkpoint that has the tokenizer of another."""
    shutil.copytree(folder, destination)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(destination)
    return destination


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "model"))


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in remove} | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})

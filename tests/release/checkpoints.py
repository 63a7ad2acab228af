"""Tiny checkpoints that have the same bytes for ever, and the stores that serve them by URL.

Every value comes from SHAKE-256 of its tensor's name, and no library writes any file. The records
depend on these bytes: to pin more, add a checkpoint and leave these as they are.
"""

import contextlib
import hashlib
import json
import math

import numpy as np
import pytest

from tests.support import hub
from tests.support.range_server import RangeServer, Reply
from tests.support.s3 import cloudless, set_variables

VOCABULARY = 264
_SPECIAL = ["<pad>", "<s>", "</s>"]
_MERGES = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["i", "n"], ["e", "r"]]
_TEMPLATE = (
    "{{ bos_token }}{% if mood is defined %}({{ mood }}){% endif %}"
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "intermediate_size": 48,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
}
_HYBRID = _COMMON | {
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "dtype": "float32",
    "layer_types": ["indexed_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "hc_count": 2,
    "hc_lowrank": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 16,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 20,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 2,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
TABLE_BYTES = 2 * 64 * 4 * 4  # They end the hybrid's file.


def write_llama(folder):
    """A plain Llama in bf16, with a tokenizer, a chat template and sampling defaults."""
    shapes = {"model.norm": (32,)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= _mlp(f"{layer}.mlp", 48) | _attention(f"{layer}.self_attn", 32)
        shapes |= {f"{layer}.{norm}_layernorm": (32,) for norm in ("input", "post_attention")}
    _write_json(folder / "config.json", _LLAMA)
    _write_json(folder / "generation_config.json", {"temperature": 0.75, "top_k": 40})
    _write_tensors(folder / "model.safetensors", _ends() | _weights(shapes), "BF16")
    write_tokenizer(folder)
    return folder


def write_adapter(folder):
    """A LoRA adapter for the Llama."""
    shapes = {}
    for module, outputs in (("q_proj", 32), ("v_proj", 16)):
        name = f"base_model.model.model.layers.0.self_attn.{module}"
        shapes |= {f"{name}.lora_A": (4, 32), f"{name}.lora_B": (outputs, 4)}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
    config |= {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0]}
    _write_json(folder / "adapter_config.json", config)
    _write_tensors(folder / "adapter_model.safetensors", _weights(shapes), "F32")
    return folder


def write_hybrid(folder):
    """A Qwen4Exp with experts and a table of two shards, and no tokenizer."""
    shapes = _mixer("model.hyper_connection_mixer")
    for layer in ("model.layers.0", "model.layers.1"):
        for part in (f"{layer}.attn_hyper_connection", f"{layer}.mlp_hyper_connection"):
            shapes |= _mixer(part) | {f"{part}.block_inject_weight": (2, 64)}
        for expert in ("experts.0", "experts.1", "shared_expert"):
            shapes |= _mlp(f"{layer}.mlp.{expert}", 16)
        shapes |= {f"{layer}.mlp.gate": (2, 32), f"{layer}.mlp.shared_expert_gate": (1, 32)}
    sparse, delta = "model.layers.0.self_attn", "model.layers.1.linear_attn"
    ple = "model.layers.1.ple"
    shapes |= _attention(sparse, 64) | {f"{sparse}.indexer.index_qk_proj": (136, 32)}
    for side in "qk":
        shapes |= {f"{sparse}.{side}_norm": (8,), f"{sparse}.indexer.{side}_layernorm": (8,)}
    for name, outputs in (("a", 4), ("b", 4), ("qkv", 64), ("z", 32)):
        shapes[f"{delta}.in_proj_{name}"] = (outputs, 32)
    shapes |= {f"{delta}.conv1d": (64, 1, 4), f"{delta}.norm": (8,), f"{delta}.out_proj": (32, 32)}
    shapes |= {f"{ple}.norm_{name}": (64,) for name in ("conv", "key", "query")}
    shapes |= {f"{ple}.conv1d": (64, 1, 4), f"{ple}.key_proj": (64, 16)}
    shapes |= {f"{ple}.value_proj": (32, 16)}
    tensors = _ends() | _weights(shapes)
    tensors |= {name: _values(name, (4,)) for name in (f"{delta}.A_log", f"{delta}.dt_bias")}
    for name, values in (
        ("layer_multipliers", [19381108380461267, 5992644710676765, 28336886165335063]),
        ("ngram_heads_offsets", [0, 23, 52, 83]),
        ("ngram_heads_vocab_sizes", [23, 29, 31, 37]),
    ):
        tensors[f"{ple}.ple_embedding.{name}"] = np.array(values, "<i8")
    tensors |= _weights({f"{ple}.ple_embedding.ngram_embedding.shard_{n}": (64, 4) for n in (0, 1)})
    _write_json(folder / "config.json", _HYBRID)
    _write_tensors(folder / "model.safetensors", tensors, "F32")
    return folder


def write_tokenizer(folder):
    """A byte-level BPE of `VOCABULARY` tokens, in which byte b has the id b + 3."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]
    tokens = [*_SPECIAL, *letters, *map("".join, _MERGES)]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": content, "special": True, **plain}
            for number, content in enumerate(_SPECIAL)
        ],
        "pre_tokenizer": by_bytes,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": _MERGES},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    _write_json(folder / "tokenizer.json", tokenizer)
    _write_json(folder / "tokenizer_config.json", config)


def write_all(root):
    """Writes llama, adapter and hybrid to `root/models`, which stands for a bucket."""
    models = root / "models"
    write_llama(models / "llama")
    write_adapter(models / "adapter")
    write_hybrid(models / "hybrid")
    return models


def checksums(models):
    return {
        path.relative_to(models).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(models.glob("*/*"))
    }


@contextlib.contextmanager
def stores(models, home, tls=None):
    """Serves the checkpoints as s3://models/NAME and gs://models/NAME, and the hybrid on a hub.

    Yields the file server. Meanwhile the environment leads there, and hides the user's credentials.
    A table's copies are named after its object's ETag, time and generation, so those are fixed.
    """

    def answer(request):
        path = models.parent / request.path.lstrip("/")
        if not (path.is_file() and "range" in request.headers):
            return None
        data = path.read_bytes()
        first, last = asked_range(request)
        part = data[first : last + 1]
        headers = {
            "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}",
            "ETag": '"first"',
            "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT",
            "x-goog-generation": "1",
        }
        return Reply(206, part, tuple(headers.items()))

    with RangeServer(models.parent, tls=tls) as files, pytest.MonkeyPatch.context() as patch:
        files.intercept = answer
        link = f"{files.url}/models/hybrid/{{}}".format
        with hub.gated_hub(models / "hybrid", link=link) as (hub_url, _):
            of_hub = {"HF_ENDPOINT": hub_url, "HF_HOME": home / "hub", "HF_TOKEN": hub.TOKEN}
            set_variables(patch, cloudless(home, files.url) | of_hub | {"HF_HUB_CACHE": None})
            yield files


def asked_range(request):
    """The first and the last byte."""
    first, last = request.headers["range"].removeprefix("bytes=").split("-")
    return int(first), int(last)


def _mlp(name, width):
    up = {f"{name}.{kind}_proj": (width, 32) for kind in ("gate", "up")}
    return up | {f"{name}.down_proj": (32, width)}


def _attention(name, queries):
    rows = {"q": queries, "k": 16, "v": 16, "o": 32}
    return {f"{name}.{kind}_proj": (count, 32) for kind, count in rows.items()}


def _mixer(name):
    mix = f"{name}.input_mix_weight"
    return {f"{name}.hc_norm": (64,), f"{mix}_down": (4, 64), f"{mix}_up": (64, 4)}


def _ends():
    """The embedding and the head. Only printable ASCII is likely, so that answers are text."""
    tensors = _weights({"model.embed_tokens": (VOCABULARY, 32), "lm_head": (VOCABULARY, 32)})
    head = tensors["lm_head.weight"]
    head *= 4
    head[: 3 + 32] = head[3 + 127 : 3 + 256] = 0
    return tensors


def _weights(shapes):
    return {f"{name}.weight": _values(name, shape) for name, shape in shapes.items()}


def _values(name, shape):
    """Multiples of 1/128, around 1 in a vector and 0 elsewhere. bf16 holds them exactly."""
    steps = np.frombuffer(hashlib.shake_256(name.encode()).digest(math.prod(shape)), np.int8) // 2
    return (steps.reshape(shape) / 128 + (len(shape) == 1)).astype("<f4")


def _write_tensors(path, tensors, dtype):
    header, data = {}, b""
    for name, values in tensors.items():
        own = "I64" if values.dtype.kind == "i" else dtype
        raw = ((values.view("<u4") >> 16).astype("<u2") if own == "BF16" else values).tobytes()
        place = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": own, "shape": values.shape, "data_offsets": place}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))

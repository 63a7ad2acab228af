"""Translates the config of Qwen4Exp's text model."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs.config import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    DeltaNet,
    Experts,
    Hybrid,
    Indexer,
    ModelConfig,
    Tables,
)
from workers.specs.hybrid_weights import TABLE_MODULE
from workers.specs.layout import PANEL, round_up
from workers.specs.prequantized import read_stored_fp8, table_said_to_be_fp8
from workers.specs.quantization import Quantization
from workers.specs.rope import read_rope
from workers.specs.tensors import Heads

MODEL_TYPES = {
    "Qwen4ExpForCausalLM": "qwen4_exp_text",
    "Qwen4ExpForConditionalGeneration": "qwen4_exp",
}

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Id = Annotated[int, msgspec.Meta(ge=0)]


class _TextConfig(msgspec.Struct):
    indexer_n_heads: _Count
    indexer_head_dim: _Count
    indexer_budget: _Count
    indexer_compress_ratio: _Count
    indexer_kv_heads: Literal[1] = 1
    vocab_size: _Count = 248_320
    hidden_size: _Count = 2048
    num_hidden_layers: _Count = 40
    num_attention_heads: _Count = 16
    num_key_value_heads: _Count = 2
    head_dim: _Count = 256
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: _Count = 32_768
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", "indexed_attention", "full_attention"]] | None = (
        None
    )
    full_attention_interval: _Count = 4
    linear_conv_kernel_dim: _Count = 4
    linear_key_head_dim: _Count = 128
    linear_value_head_dim: _Count = 128
    linear_num_key_heads: _Count = 16
    linear_num_value_heads: _Count = 32
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    moe_intermediate_size: _Count = 512
    shared_expert_intermediate_size: _Count = 512
    num_experts: _Count = 512
    num_experts_per_tok: _Count = 10
    norm_topk_prob: bool = True
    hc_count: _Count = 4
    hc_lowrank: _Count = 320
    ple_layer_ids: list[_Count] | None = None
    ple_embed_dim: _Count | None = None
    ple_conv_kernel_size: _Count = 4
    ngram_size: Annotated[int, msgspec.Meta(ge=2)] = 3
    heads_per_ngram: _Count = 8
    ngram_vocab_size_base: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)] = 20_000_000
    make_ngram_vocab_size_divisible_by: _Count = 128
    eos_token_id: _Id | list[_Id] | None = None


def text_config(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint that has a vision tower too nests it."""
    nested = raw.get("text_config")
    return nested if isinstance(nested, dict) else raw


def translate_qwen4_exp(name: str, raw: Mapping[str, Any]) -> ModelConfig:
    hub = msgspec.convert(text_config(raw), _TextConfig, strict=False)
    count = hub.num_hidden_layers
    recurrent = [kind == "linear_attention" for kind in hub.layer_types or ()]
    recurrent = recurrent or [(n + 1) % hub.full_attention_interval > 0 for n in range(count)]
    rope, max_positions = read_rope(
        text_config(raw), hub.head_dim, hub.max_position_embeddings, partial=True
    )
    _check(hub, recurrent, 2 * len(rope.frequencies))
    keys, ratio = hub.linear_num_key_heads, hub.indexer_compress_ratio
    hybrid = Hybrid(
        recurrent=tuple(recurrent),
        streams=hub.hc_count,
        mix_rank=hub.hc_lowrank,
        delta_net=DeltaNet(
            keys=Heads(keys, hub.linear_key_head_dim, keys, shared=True),
            values=Heads(hub.linear_num_value_heads, hub.linear_value_head_dim, keys),
            taps=hub.linear_conv_kernel_dim,
            gate=hub.output_gate_type or "silu",
        ),
        indexer=Indexer(
            hub.indexer_n_heads, hub.indexer_head_dim, ratio, hub.indexer_budget // ratio
        ),
        tables=_tables(hub, raw),
    )
    return ModelConfig(
        architecture=name,
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        mlp_size=hub.shared_expert_intermediate_size,
        num_heads=hub.num_attention_heads,
        num_kv_heads=hub.num_key_value_heads,
        head_dim=hub.head_dim,
        norm_eps=hub.rms_norm_eps,
        max_positions=max_positions,
        rope=rope,
        windows=(None,) * count,
        qkv_bias=hub.attention_bias,
        out_bias=hub.attention_bias,
        experts=Experts(
            *(hub.num_experts, hub.num_experts_per_tok, hub.moe_intermediate_size),
            normalize=hub.norm_topk_prob,
            layers=frozenset(range(count)),
        ),
        quantization=Quantization(stored=read_stored_fp8(raw)),
        hybrid=hybrid,
        head_tensor=EMBEDDING_TENSOR if raw.get("tie_word_embeddings") else HEAD_TENSOR,
    )


def _check(hub: _TextConfig, recurrent: list[bool], rotated: int) -> None:
    layers, ratio = hub.ple_layer_ids or [], hub.indexer_compress_ratio
    heads = (hub.ngram_size - 1) * hub.heads_per_ngram
    faults = {
        "layer_types must have one entry for each layer": len(recurrent) != hub.num_hidden_layers,
        "num_key_value_heads must divide num_attention_heads": (
            hub.num_attention_heads % hub.num_key_value_heads
        ),
        "linear_num_key_heads must divide linear_num_value_heads": (
            hub.linear_num_value_heads % hub.linear_num_key_heads
        ),
        "num_experts_per_tok is more than num_experts": hub.num_experts_per_tok > hub.num_experts,
        f"indexer_compress_ratio must divide indexer_budget, and the page size of {PANEL}": (
            hub.indexer_budget % ratio or PANEL % ratio
        ),
        "the rotated features must fit a head, and indexer_head_dim": (
            rotated > min(hub.head_dim, hub.indexer_head_dim)
        ),
        "ple_layer_ids, which count from one, must be linear_attention layers": not all(
            n <= len(recurrent) and recurrent[n - 1] for n in layers
        ),
        f"ple_embed_dim must be a multiple of the {heads} n-gram heads": (
            layers and (hub.ple_embed_dim or hub.hidden_size) % heads
        ),
        "ple_layer_ids needs an eos_token_id": layers and hub.eos_token_id in (None, []),
    }
    if found := [fault for fault, is_so in faults.items() if is_so]:
        raise CheckpointError(f"config.json: {'; '.join(found)}")


def _tables(hub: _TextConfig, raw: Mapping[str, Any]) -> Tables | None:
    if not hub.ple_layer_ids or hub.eos_token_id is None:
        return None
    heads, primes = (hub.ngram_size - 1) * hub.heads_per_ngram, _primes(hub.ngram_vocab_size_base)
    # Each head of each table has a prime number of rows, the next that no head has yet.
    unit, layers = hub.make_ngram_vocab_size_divisible_by, sorted({*hub.ple_layer_ids})
    rows = [round_up(sum(itertools.islice(primes, heads)), unit) for _ in layers]
    module = f"model.layers.{layers[0] - 1}.{TABLE_MODULE}"
    return Tables(
        layers=tuple(number - 1 for number in layers),
        rows=tuple(rows),
        width=(hub.ple_embed_dim or hub.hidden_size) // heads,
        dtype="F8_E4M3" if table_said_to_be_fp8(raw, module) else "BF16",
        order=hub.ngram_size,
        heads=heads,
        taps=hub.ple_conv_kernel_size,
        eos_id=hub.eos_token_id if isinstance(hub.eos_token_id, int) else hub.eos_token_id[0],
    )


def _primes(least: int) -> Iterator[int]:
    numbers = itertools.count(max(least, 2))
    return (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))

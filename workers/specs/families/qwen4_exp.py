"""Qwen4Exp's text model: delta nets and sparse attention, over several residual streams."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs.backends import PANEL, round_up
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, ModelConfig
from workers.specs.hub_config import Count, Family, Raw
from workers.specs.layers import ExpertsSpec, HyperConnectionSpec, LayerSpec, MlpSpec, NormSpec
from workers.specs.mixers import DeltaNetSpec, Indexer, SparseAttentionSpec
from workers.specs.parameters import ModuleNames
from workers.specs.quantization_config import table_said_to_be_fp8
from workers.specs.rope import read_rope
from workers.specs.tables import NgramSpec, table_name
from workers.specs.tensors import Heads

_Id = Annotated[int, msgspec.Meta(ge=0)]
_LayerType = Literal["linear_attention", "indexed_attention", "full_attention"]
_NAMES = ModuleNames(
    around_mixer=("attn_hyper_connection",),
    around_ffn=("mlp_hyper_connection",),
    before_head="hyper_connection_mixer",
)


class _TextConfig(msgspec.Struct):
    indexer_n_heads: Count
    indexer_head_dim: Count
    indexer_budget: Count
    indexer_compress_ratio: Count
    indexer_kv_heads: Literal[1] = 1
    vocab_size: Count = 248_320
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 2
    head_dim: Count = 256
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Count = 32_768
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    layer_types: list[_LayerType] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    hc_count: Count = 4
    hc_lowrank: Count = 320
    ple_layer_ids: list[Count] | None = None
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Count = 4
    ngram_size: Annotated[int, msgspec.Meta(ge=2)] = 3
    heads_per_ngram: Count = 8
    ngram_vocab_size_base: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)] = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    eos_token_id: _Id | list[_Id] | None = None
    tie_word_embeddings: bool | None = False


def _translate(name: str, raw: Raw) -> ModelConfig:
    hub = msgspec.convert(raw, _TextConfig, strict=False)
    count = hub.num_hidden_layers
    recurrent = [kind == "linear_attention" for kind in hub.layer_types or ()]
    recurrent = recurrent or [(n + 1) % hub.full_attention_interval > 0 for n in range(count)]
    rope = read_rope(raw, hub.head_dim, hub.max_position_embeddings, partial=True)
    _check(hub, recurrent, 2 * len(rope.frequencies))
    keys, ratio = hub.linear_num_key_heads, hub.indexer_compress_ratio
    delta_net = DeltaNetSpec(
        keys=Heads(keys, hub.linear_key_head_dim, keys, shared=True),
        values=Heads(hub.linear_num_value_heads, hub.linear_value_head_dim, keys),
        taps=hub.linear_conv_kernel_dim,
        gate=hub.output_gate_type or "silu",
    )
    indexer = Indexer(hub.indexer_n_heads, hub.indexer_head_dim, ratio, hub.indexer_budget // ratio)
    heads = (hub.num_attention_heads, hub.num_key_value_heads, hub.head_dim)
    attention = SparseAttentionSpec(*heads, rope, indexer, hub.attention_bias)
    experts = ExpertsSpec(
        count=hub.num_experts,
        per_token=hub.num_experts_per_tok,
        size=hub.moe_intermediate_size,
        normalize=hub.norm_topk_prob,
        shared=MlpSpec(hub.shared_expert_intermediate_size),
    )
    norms, tables = NormSpec(hub.rms_norm_eps, centred=True), _tables(hub, raw)
    residual = HyperConnectionSpec(streams=hub.hc_count, rank=hub.hc_lowrank)
    layers = tuple(
        LayerSpec(delta_net if is_recurrent else attention, experts, norms, residual, tables.get(n))
        for n, is_recurrent in enumerate(recurrent)
    )
    head = EMBEDDING_TENSOR if hub.tie_word_embeddings else HEAD_TENSOR
    sizes = (hub.vocab_size, hub.hidden_size, rope.max_positions)
    return ModelConfig(name, *sizes, layers, _NAMES, head_tensor=head)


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


def _tables(hub: _TextConfig, raw: Raw) -> dict[int, NgramSpec]:
    """The per-layer embeddings, by layer."""
    if not hub.ple_layer_ids or hub.eos_token_id is None:
        return {}
    heads, primes = (hub.ngram_size - 1) * hub.heads_per_ngram, _primes(hub.ngram_vocab_size_base)
    layers = sorted({number - 1 for number in hub.ple_layer_ids})
    return {
        layer: NgramSpec(
            # Each head of each table has a prime number of rows, the next that no head has yet.
            rows=round_up(
                sum(itertools.islice(primes, heads)), hub.make_ngram_vocab_size_divisible_by
            ),
            width=(hub.ple_embed_dim or hub.hidden_size) // heads,
            dtype="F8_E4M3" if table_said_to_be_fp8(raw, table_name(layers[0])) else "BF16",
            order=hub.ngram_size,
            heads=heads,
            taps=hub.ple_conv_kernel_size,
            eos_id=hub.eos_token_id if isinstance(hub.eos_token_id, int) else hub.eos_token_id[0],
            streams=hub.hc_count,
            hidden_size=hub.hidden_size,
        )
        for layer in layers
    }


def _primes(least: int) -> Iterator[int]:
    numbers = itertools.count(max(least, 2))
    return (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))


_MODEL_TYPES = {
    "Qwen4ExpForCausalLM": "qwen4_exp_text",
    "Qwen4ExpForConditionalGeneration": "qwen4_exp",
}
# The same model under another name, which has defaults for the indexer.
_MOE_TYPES = {
    "Qwen4MoeForCausalLM": "qwen4_moe_text",
    "Qwen4MoeForConditionalGeneration": "qwen4_moe",
}
_MOE_DEFAULTS = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048}
FAMILIES = [
    Family(_MODEL_TYPES, _translate),
    Family(_MOE_TYPES, _translate, _MOE_DEFAULTS | {"indexer_compress_ratio": 4}),
]

"""Translates each supported architecture's config.json into a `ModelConfig`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs import qwen4_exp
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, Experts, ModelConfig, Multipliers
from workers.specs.prequantized import read_stored_fp8
from workers.specs.quantization import Quantization
from workers.specs.rope import read_rope

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Factor = Annotated[float, msgspec.Meta(gt=0)]


class _HubConfig(msgspec.Struct):
    """The keys that we read. Defaults are those that all our architectures share."""

    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    max_position_embeddings: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # Qwen's configs have either name for the number of experts.
    num_local_experts: _Count | None = None
    num_experts: _Count = 8
    num_experts_per_tok: _Count = 2
    moe_intermediate_size: _Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: _Count = 1
    mlp_only_layers: list[int] | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: _Factor = 1.0
    logits_scaling: _Factor = 1.0


def _llama(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    bias = hub.attention_bias
    return replace(base, qkv_bias=bias, out_bias=bias, mlp_bias=hub.mlp_bias)


def _mistral(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    sliding = [kind == "sliding_attention" for kind in hub.layer_types or ()]
    return replace(base, windows=_windows(hub, sliding or [True] * hub.num_hidden_layers))


def _qwen2(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    return replace(base, qkv_bias=True, windows=_qwen_windows(hub))


def _qwen3(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    bias = hub.attention_bias
    return replace(base, qkv_bias=bias, out_bias=bias, qk_norm=True, windows=_qwen_windows(hub))


def _mixtral(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    experts = replace(_experts(hub), module="block_sparse_moe", projections=("w1", "w3", "w2"))
    return replace(_mistral(base, hub), experts=experts)


def _qwen3_moe(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    step, count = hub.decoder_sparse_step, hub.num_hidden_layers
    experts = replace(
        _experts(hub),
        mlp_size=hub.moe_intermediate_size,
        normalize=hub.norm_topk_prob,
        layers=frozenset(range(step - 1, count, step)) - set(hub.mlp_only_layers or ()),
    )
    windows = _windows(hub, [hub.use_sliding_window] * count)
    return replace(_qwen3(base, hub), experts=experts, windows=windows)


def _granite_moe(base: ModelConfig, hub: _HubConfig) -> ModelConfig:
    return replace(
        base,
        qkv_bias=hub.attention_bias,
        out_bias=hub.attention_bias,
        experts=replace(_experts(hub), module="block_sparse_moe", router="router.layer"),
        multipliers=Multipliers(
            embedding=hub.embedding_multiplier,
            residual=hub.residual_multiplier,
            scores=hub.attention_multiplier,
            logits=1 / hub.logits_scaling,
        ),
    )


def _experts(hub: _HubConfig) -> Experts:
    count, per_token = hub.num_local_experts or hub.num_experts, hub.num_experts_per_tok
    if per_token > count:
        raise CheckpointError(f"config.json: a token cannot go to {per_token} of {count} experts")
    layers = frozenset(range(hub.num_hidden_layers))
    return Experts(count, per_token, hub.intermediate_size, normalize=True, layers=layers)


def _qwen_windows(hub: _HubConfig) -> tuple[int | None, ...]:
    sliding = [kind == "sliding_attention" for kind in hub.layer_types or ()]
    sliding = sliding or [n >= hub.max_window_layers for n in range(hub.num_hidden_layers)]
    return _windows(hub, [hub.use_sliding_window and slides for slides in sliding])


def _windows(hub: _HubConfig, sliding: list[bool]) -> tuple[int | None, ...]:
    if len(sliding) != hub.num_hidden_layers:
        raise CheckpointError(
            f"config.json lists {len(sliding)} layer_types for {hub.num_hidden_layers} layers"
        )
    if any(sliding) and hub.sliding_window is not None and hub.sliding_window <= 0:
        raise CheckpointError(f"config.json: sliding_window {hub.sliding_window} is not positive")
    return tuple(hub.sliding_window if slides else None for slides in sliding)


@dataclass(frozen=True)
class _Architecture:
    model_type: str
    translate: Callable[[ModelConfig, _HubConfig], ModelConfig]
    defaults: Mapping[str, float | None] = field(default_factory=dict)  # For keys left out.


ARCHITECTURES = {
    "LlamaForCausalLM": _Architecture("llama", _llama, {"max_position_embeddings": 2048}),
    "MistralForCausalLM": _Architecture(
        "mistral", _mistral, {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
    ),
    "Qwen2ForCausalLM": _Architecture("qwen2", _qwen2, {"max_position_embeddings": 32_768}),
    "Qwen3ForCausalLM": _Architecture(
        "qwen3", _qwen3, {"max_position_embeddings": 32_768, "head_dim": 128}
    ),
    "MixtralForCausalLM": _Architecture(
        "mixtral",
        _mixtral,
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    ),
    "Qwen3MoeForCausalLM": _Architecture(
        "qwen3_moe",
        _qwen3_moe,
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
    "GraniteMoeForCausalLM": _Architecture(
        "granitemoe", _granite_moe, {"max_position_embeddings": 2048}
    ),
}


def translate_config(raw: Mapping[str, Any]) -> ModelConfig:
    name = _architecture_name(raw)
    try:
        if name in qwen4_exp.MODEL_TYPES:
            return qwen4_exp.translate_qwen4_exp(name, raw)
        architecture = ARCHITECTURES[name]
        raw = {**architecture.defaults, **raw}
        hub = msgspec.convert(raw, _HubConfig, strict=False)  # Tools write 4096.0 and "4096" too.
        return architecture.translate(_shared(name, hub, raw), hub)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {error}") from error


class UnknownArchitecture(CheckpointError):
    """It is none of our own. vLLM may know it."""


def _architecture_name(raw: Mapping[str, Any]) -> str:
    named = raw.get("architectures")
    types = {name: each.model_type for name, each in ARCHITECTURES.items()} | qwen4_exp.MODEL_TYPES
    for name, model_type in types.items():
        if named == [name] or (not named and raw.get("model_type") == model_type):
            return name
    raise UnknownArchitecture(
        f"config.json: unknown architecture {named or raw.get('model_type')!r}; "
        f"the supported ones are {', '.join(types)}"
    )


def _shared(name: str, hub: _HubConfig, raw: Mapping[str, Any]) -> ModelConfig:
    kv_heads = hub.num_key_value_heads or hub.num_attention_heads
    head_dim = hub.head_dim or hub.hidden_size // hub.num_attention_heads
    if hub.hidden_act.strip().lower() not in ("silu", "swish"):
        raise CheckpointError(f"config.json: hidden_act {hub.hidden_act!r} is not supported")
    if hub.num_attention_heads % kv_heads:
        raise CheckpointError(
            f"config.json: {hub.num_attention_heads} attention heads cannot share "
            f"{kv_heads} KV heads evenly"
        )
    if head_dim % 2 or head_dim == 0:
        raise CheckpointError(f"config.json: rotary needs an even head size, not {head_dim}")
    rope, max_positions = read_rope(raw, head_dim, hub.max_position_embeddings)
    return ModelConfig(
        architecture=name,
        vocab_size=hub.vocab_size,
        hidden_size=hub.hidden_size,
        mlp_size=hub.intermediate_size,
        num_heads=hub.num_attention_heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=hub.rms_norm_eps,
        max_positions=max_positions,
        rope=rope,
        windows=(None,) * hub.num_hidden_layers,
        head_tensor=EMBEDDING_TENSOR if hub.tie_word_embeddings else HEAD_TENSOR,
        quantization=Quantization(stored=read_stored_fp8(raw)),
    )

"""Translates each supported architecture's config.json into a `ModelConfig`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, ModelConfig
from workers.specs.rope import read_rope

_Count = Annotated[int, msgspec.Meta(gt=0)]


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
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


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
    defaults: Mapping[str, int] = field(default_factory=dict)  # For keys a config leaves out.


ARCHITECTURES = {
    "LlamaForCausalLM": _Architecture("llama", _llama, {"max_position_embeddings": 2048}),
    "MistralForCausalLM": _Architecture(
        "mistral", _mistral, {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
    ),
    "Qwen2ForCausalLM": _Architecture("qwen2", _qwen2, {"max_position_embeddings": 32_768}),
    "Qwen3ForCausalLM": _Architecture(
        "qwen3", _qwen3, {"max_position_embeddings": 32_768, "head_dim": 128}
    ),
}


def translate_config(raw: Mapping[str, Any]) -> ModelConfig:
    name = _architecture_name(raw)
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise CheckpointError(
            f"config.json: quantized checkpoints ({method or quantization}) are not supported; "
            "use the model's bf16 weights"
        )
    architecture = ARCHITECTURES[name]
    try:
        hub = msgspec.convert({**architecture.defaults, **raw}, _HubConfig)
        return architecture.translate(_shared(name, hub, raw), hub)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {error}") from error


def _architecture_name(raw: Mapping[str, Any]) -> str:
    named = raw.get("architectures")
    for name, architecture in ARCHITECTURES.items():
        if named == [name] or (not named and raw.get("model_type") == architecture.model_type):
            return name
    raise CheckpointError(
        f"config.json: unknown architecture {named or raw.get('model_type')!r}; "
        f"the supported ones are {', '.join(ARCHITECTURES)}"
    )


def _shared(name: str, hub: _HubConfig, raw: Mapping[str, Any]) -> ModelConfig:
    kv_heads = hub.num_key_value_heads or hub.num_attention_heads
    head_dim = hub.head_dim or hub.hidden_size // hub.num_attention_heads
    if hub.hidden_act not in ("silu", "swish"):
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
    )

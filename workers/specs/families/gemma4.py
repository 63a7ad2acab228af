"""Gemma 4's text model. Layers without a window have wider heads, and may have experts too."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs.config import ModelConfig
from workers.specs.hub_config import Count, Factor, Family, HubConfig, Raw
from workers.specs.layers import BlockSpec, LayerSpec, NormSpec, ParallelExpertsSpec, ResidualSpec
from workers.specs.mixers import AttentionSpec
from workers.specs.parameters import ModuleNames

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_NAMES = ModuleNames(
    mixture="",
    router="router.proj",
    shared_expert="mlp",
    around_mixer=("input_layernorm", "post_attention_layernorm"),
    around_ffn=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
# The small variants have these. Both would reach across stages.
_UNSUPPORTED = ("hidden_size_per_layer_input", "num_kv_shared_layers")


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Config(HubConfig, kw_only=True):
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    rope_parameters: dict[str, dict[str, Any]] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # transformers saves those two as this.
    attention_k_eq_v: bool = False
    hidden_size_per_layer_input: int | None = 256
    num_kv_shared_layers: int | None = 0
    final_logit_softcapping: Factor | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    enable_moe_block: bool = False
    num_experts: Count | None = None  # type: ignore[assignment]
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def attention_of(self, layer: int, window: int | None) -> AttentionSpec:
        own = _Heads()
        if self.per_layer_config is not None:
            listed = {key.lstrip("0"): heads for key, heads in self.per_layer_config.items()}
            own = listed.get(str(layer).lstrip("0"), own)
        elif not window:
            fewer = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _Heads(self.global_head_dim, fewer)
        changes = {key: value for key, value in msgspec.structs.asdict(own).items() if value}
        kind = "sliding_attention" if window else "full_attention"
        return msgspec.structs.replace(self, **changes).attention(
            {"rope_parameters": (_ROPES | (self.rope_parameters or {}))[kind]},
            partial=not window,
            window=window,
            scale=1.0,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=True,
            v_norm=True,
            keys_as_values=self.attention_k_eq_v and not window,
        )

    def ffn(self) -> BlockSpec:
        mlp = self.mlp()
        if not self.enable_moe_block:
            return mlp
        count, per_token, size = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and per_token and size and per_token <= count):
            raise CheckpointError(
                "config.json: enable_moe_block needs moe_intermediate_size, and top_k_experts of "
                "at most num_experts"
            )
        own = ParallelExpertsSpec(count, per_token, size, shared=mlp, shared_gate=False)
        return replace(own, activation=mlp.activation)


def _translate(name: str, raw: Raw) -> ModelConfig:
    hub = _Config.read(raw)
    if unsupported := [key for key in _UNSUPPORTED if getattr(hub, key)]:
        raise CheckpointError(
            f"config.json: {' and '.join(unsupported)} is not supported in {name}"
        )
    sliding = [*hub.sliding(lambda layer: (layer + 1) % 6 > 0)[:-1], False]
    mixers = [hub.attention_of(*each) for each in enumerate(hub.windows(sliding))]
    if len({*mixers}) > len({*sliding}):
        raise CheckpointError("config.json: per_layer_config must be the same for a type of layer")
    norms, residual = NormSpec(hub.rms_norm_eps), ResidualSpec(norm_output=True, layer_scalar=True)
    return hub.model(
        name,
        [LayerSpec(mixer, hub.ffn(), norms, residual) for mixer in mixers],
        names=_NAMES,
        embedding_scale=hub.hidden_size**0.5,
        rounds_embedding_scale=True,
        logit_cap=hub.final_logit_softcapping,
    )


_MODEL_TYPES = {"Gemma4ForCausalLM": "gemma4_text", "Gemma4ForConditionalGeneration": "gemma4"}
FAMILIES = [Family(_MODEL_TYPES, _translate, _DEFAULTS)]

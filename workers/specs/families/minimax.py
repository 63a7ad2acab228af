"""MiniMax-M2: experts in every layer, and norms over all heads together."""

from dataclasses import replace
from typing import Literal

from workers.errors import CheckpointError
from workers.specs.config import ModelConfig
from workers.specs.hub_config import Count, Family, HubConfig, Raw
from workers.specs.layers import SigmoidRouter
from workers.specs.parameters import ModuleNames

_DEFAULTS = {"num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8}
_DEFAULTS |= {"max_position_embeddings": 196_608, "rope_theta": 5_000_000}
_NAMES = ModuleNames(
    mixture="block_sparse_moe",
    router_bias="e_score_correction_bias",
    expert_projections=("w1", "w3", "w2"),
)


class _Config(HubConfig, kw_only=True):
    head_dim: Count = 128
    rotary_dim: Count | None = None
    # Only the checkpoints' own code reads these, and no published model has other values.
    attn_type_list: list[Literal[1]] | None = None
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    sliding_window: None = None
    use_qk_norm: bool = True
    use_routing_bias: bool = True


def _translate(name: str, raw: Raw) -> ModelConfig:
    hub = _Config.read(raw)
    if not (hub.use_qk_norm and hub.use_routing_bias):
        raise CheckpointError(f"config.json: {name} needs use_qk_norm and use_routing_bias")
    if hub.rotary_dim:
        raw = {"partial_rotary_factor": hub.rotary_dim / hub.head_dim, **raw}
    attention = hub.attention(raw, partial=True, qk_norm=True, norms_span_heads=True)
    experts = replace(hub.experts(), sigmoid=SigmoidRouter())
    return hub.model(name, hub.layers(attention, experts), names=_NAMES)


FAMILIES = [Family({"MiniMaxM2ForCausalLM": "minimax_m2"}, _translate, _DEFAULTS, falls_back=True)]

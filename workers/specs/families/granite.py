"""Granite with experts. It has multipliers where other models have none."""

from dataclasses import replace

from workers.specs.config import ModelConfig
from workers.specs.hub_config import Count, Factor, Family, HubConfig, Raw
from workers.specs.layers import ResidualSpec
from workers.specs.parameters import ModuleNames

_NAMES = ModuleNames(mixture="block_sparse_moe", router="router.layer")


class _Config(HubConfig, kw_only=True):
    max_position_embeddings: Count = 2048
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0


def _translate(name: str, raw: Raw) -> ModelConfig:
    hub = _Config.read(raw)
    bias, residual = hub.attention_bias, ResidualSpec(hub.residual_multiplier)
    attention = hub.attention(raw, qkv_bias=bias, out_bias=bias, scale=hub.attention_multiplier)
    return hub.model(
        name,
        [replace(layer, residual=residual) for layer in hub.layers(attention, hub.experts())],
        names=_NAMES,
        embedding_scale=hub.embedding_multiplier,
        logit_scale=1 / hub.logits_scaling,
    )


FAMILIES = [Family({"GraniteMoeForCausalLM": "granitemoe"}, _translate)]

"""Mistral, and Mixtral, which has experts."""

from workers.specs.config import ModelConfig
from workers.specs.hub_config import Family, HubConfig, Raw
from workers.specs.parameters import ModuleNames

_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_MIXTRAL_DEFAULTS = _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_MIXTRAL_NAMES = ModuleNames(mixture="block_sparse_moe", expert_projections=("w1", "w3", "w2"))


def _mistral(name: str, raw: Raw) -> ModelConfig:
    hub = HubConfig.read(raw)
    return hub.model(name, hub.layers(hub.attention(raw), hub.mlp(), hub.sliding(lambda _: True)))


def _mixtral(name: str, raw: Raw) -> ModelConfig:
    hub = HubConfig.read(raw)
    layers = hub.layers(hub.attention(raw), hub.experts(), hub.sliding(lambda _: True))
    return hub.model(name, layers, names=_MIXTRAL_NAMES)


FAMILIES = [
    Family({"MistralForCausalLM": "mistral"}, _mistral, _DEFAULTS),
    Family({"MixtralForCausalLM": "mixtral"}, _mixtral, _MIXTRAL_DEFAULTS),
]

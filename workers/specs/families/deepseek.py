"""DeepSeek-V3 and V3.2, and the models in their mould: Kimi-K2, and GLM from 4.5 on.

All have a few dense layers, then experts behind a sigmoid router, and an MTP layer after the last.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from workers.errors import CheckpointError
from workers.specs.config import ModelConfig, Mtp
from workers.specs.hub_config import Count, Factor, Family, HubConfig, Raw
from workers.specs.layers import BlockSpec, ExpertsSpec, LayerSpec, MlpSpec, NormSpec, SigmoidRouter
from workers.specs.mixers import Indexer, LatentAttentionSpec
from workers.specs.parameters import ModuleNames
from workers.specs.rope import read_rope

_Number = Annotated[int, msgspec.Meta(ge=0)]
_NAMES = ModuleNames(shared_expert="shared_experts")


class _Config(HubConfig, kw_only=True):
    num_local_experts: Count = msgspec.field(default=256, name="n_routed_experts")
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2048
    n_shared_experts: _Number | None = 1
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 2.5
    first_k_dense_replace: _Number = 3
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    num_nextn_predict_layers: _Number = 1
    layer_types: (
        list[Literal["full_attention", "indexed_attention", "deepseek_sparse_attention"]] | None
    ) = None  # type: ignore[assignment]
    # Only the checkpoints' own code reads these, and no published model has other values.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def mixture(self) -> ExpertsSpec:
        experts, groups = self.experts(), self.n_group
        each = experts.count // groups
        if experts.count % groups or not self.topk_group <= groups or each < min(groups, 2):
            raise CheckpointError(
                f"config.json: n_group {groups} must cut the {experts.count} experts into equal "
                f"groups of two or more, and be at least topk_group {self.topk_group}"
            )
        if self.topk_group * each < experts.per_token:
            raise CheckpointError(
                f"config.json: topk_group {self.topk_group} leaves fewer experts than "
                f"num_experts_per_tok {experts.per_token}"
            )
        size, shared = self.moe_intermediate_size, self.n_shared_experts
        return replace(
            experts,
            size=size,
            normalize=self.norm_topk_prob,
            shared=MlpSpec(shared * size, self.mlp_bias) if shared else None,
            shared_gate=False,
            sigmoid=SigmoidRouter(groups, self.topk_group, self.routed_scaling_factor),
        )

    def assemble(self, name: str, mixers: Sequence[BlockSpec]) -> ModelConfig:
        """The model with these mixers. Its MTP layer has the first one's kind."""
        count, norms, experts = self.num_hidden_layers, NormSpec(self.rms_norm_eps), self.mixture()
        dense = [kind == "dense" for kind in self.mlp_layer_types or ()]
        dense = dense or [layer < self.first_k_dense_replace for layer in range(count)]
        self.check_length("mlp_layer_types", dense)
        layers = [
            LayerSpec(mixer, self.mlp(self.mlp_bias) if is_dense else experts, norms)
            for mixer, is_dense in zip(mixers, dense, strict=True)
        ]
        stored = f"model.layers.{count}."
        renames = (
            (f"{stored}shared_head.norm.", "model.norm."),
            *((f"{stored}{copy}.", None) for copy in ("shared_head", "embed_tokens")),
            *((f"{stored}{own}.", f"model.{own}.") for own in ("enorm", "hnorm", "eh_proj")),
            (stored, "model.layers.0."),
        )
        extra = max(self.num_nextn_predict_layers, 1)
        mtp = Mtp(LayerSpec(mixers[0], experts, norms), renames, extra)
        return self.model(name, layers, names=_NAMES, mtp=mtp)


class _LatentConfig(_Config, kw_only=True):
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Annotated[int, msgspec.Meta(gt=0, multiple_of=2)] = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 2048
    indexer_rope_interleave: bool = False
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: (
        Annotated[str, msgspec.Meta(pattern="^[FS]+$")] | list[Literal["full", "shared"]] | None
    ) = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def latent_attention(self, raw: Raw) -> LatentAttentionSpec:
        return LatentAttentionSpec(
            num_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            rope=read_rope(raw, self.qk_rope_head_dim, self.max_position_embeddings),
            rope_pairs=self.rope_interleave,
            bias=self.attention_bias,
        )

    def shares_choices(self) -> list[bool]:
        """Which layers have no indexer, by any of the three ways to say so."""
        numbers = range(self.num_hidden_layers)
        since = (max(layer - self.index_skip_topk_offset + 1, 0) for layer in numbers)
        listed = self.indexer_types or self.index_topk_pattern or ()
        shares = [kind in ("shared", "S") for kind in listed]
        shares = shares or [n % max(self.index_topk_freq, 1) > 0 for n in since]
        self.check_length("indexer_types", shares)
        if shares[0]:
            raise CheckpointError("config.json: indexer_types must begin with a full layer")
        return shares


def _dense(name: str, raw: Raw) -> ModelConfig:
    hub = _LatentConfig.read(raw)
    return hub.assemble(name, [hub.latent_attention(raw)] * hub.num_hidden_layers)


def _sparse(name: str, raw: Raw) -> ModelConfig:
    hub = _LatentConfig.read(raw)
    if hub.q_lora_rank is None or hub.index_head_dim < hub.qk_rope_head_dim:
        raise CheckpointError(
            "config.json: the indexer needs a q_lora_rank, and an index_head_dim of at least "
            "qk_rope_head_dim"
        )
    attention = replace(
        hub.latent_attention(raw),
        indexer=Indexer(hub.index_n_heads, hub.index_head_dim, 1, hub.index_topk),
        indexer_pairs=hub.indexer_rope_interleave,
    )
    return hub.assemble(name, [replace(attention, shares_choices=s) for s in hub.shares_choices()])


class _Glm4Config(_Config, kw_only=True):
    use_qk_norm: bool = False


def _glm4(name: str, raw: Raw) -> ModelConfig:
    hub = _Glm4Config.read(raw)
    own = hub.attention(raw, partial=True, qkv_bias=hub.attention_bias, qk_norm=hub.use_qk_norm)
    return hub.assemble(name, [own] * hub.num_hidden_layers)


_V3 = {"n_group": 8, "topk_group": 4, "max_position_embeddings": 4096}
_V32 = _V3 | {"max_position_embeddings": 163_840}
_GLM = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202_752}
_GLM4 = _GLM | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "num_key_value_heads": 8}
_GLM4 |= {"routed_scaling_factor": 1, "first_k_dense_replace": 1, "partial_rotary_factor": 0.5}
_GLM4 |= {"max_position_embeddings": 131_072}
_GLM5 = _GLM | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
_FLASH = _GLM5 | {"q_lora_rank": 768, "n_routed_experts": 64, "moe_intermediate_size": 1536}
_FLASH |= {"num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1}
_GLM5 |= {"index_n_heads": 32, "indexer_rope_interleave": True}

# Kimi-K2 is published under DeepSeek's class.
_V3_TYPES = {"DeepseekV3ForCausalLM": "deepseek_v3", "KimiK25ForConditionalGeneration": "kimi_k25"}
FAMILIES = [
    Family(_V3_TYPES, _dense, _V3),
    Family({"DeepseekV32ForCausalLM": "deepseek_v32"}, _sparse, _V32),
    Family({"Glm4MoeForCausalLM": "glm4_moe"}, _glm4, _GLM4, falls_back=True),
    Family({"Glm4MoeLiteForCausalLM": "glm4_moe_lite"}, _dense, _FLASH),
    Family({"GlmMoeDsaForCausalLM": "glm_moe_dsa"}, _sparse, _GLM5),
]

"""Refuses, by name, the features of vLLM's models that we would otherwise run wrongly."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import MoERunner, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.models.registry import ModelRegistry

from workers.errors import CheckpointError
from workers.specs.matching import some
from workers.vllm_backend.weights import layer_of

_SPARE = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\bmtp")
_MEDIA = "images or other media as input"


def check_raw_config(architecture: str, raw: Mapping[str, Any]) -> None:
    """Refuses media models before vLLM imports them, which needs libraries that may be missing."""
    _refuse(architecture, {_MEDIA: raw.get("vision_config") or raw.get("audio_config")})


def check_config(architecture: str, described: Any) -> None:
    text = described.hf_text_config
    kinds = set(getattr(text, "layer_types", None) or ())
    recurrent = described.is_attention_free or described.is_hybrid or described.has_inner_state
    _refuse(
        architecture,
        {
            "an encoder and a decoder": described.is_encoder_decoder,
            _MEDIA: described.is_multimodal_model,
            "Mamba or other recurrent layers": recurrent,
            "multi-head latent attention (MLA)": getattr(text, "kv_lora_rank", None),
            "ALiBi": described.uses_alibi,
            "multimodal rotary positions": described.uses_mrope,
            "no head that generates text": described.runner_type != "generate",
            **{f"{kind} layers": True for kind in kinds - {"full_attention", "sliding_attention"}},
        },
    )
    # vLLM would try transformers' code, and drop whatever that passes to attention as a mask.
    if architecture not in ModelRegistry.get_supported_archs():
        raise CheckpointError(f"{architecture} is not one of the architectures that vLLM knows")


def check_skipped(architecture: str, names: Iterable[str], described: Any) -> None:
    """Refuses if vLLM skipped stored tensors, other than masks and layers that only draft."""
    layers = described.get_total_num_hidden_layers()
    lost = [n for n in names if not _SPARE.search(n) and (layer_of(n) or 0) < layers]
    if lost:
        raise CheckpointError(f"vLLM's {architecture} would ignore {some(sorted(lost))}")


def check_modules(architecture: str, model: nn.Module, layers: int) -> None:
    stateful = {n: m for n, m in model.named_modules() if isinstance(m, AttentionLayerBase)}
    attention = [module for module in stateful.values() if type(module) is Attention]
    others = [type(module).__name__ for module in stateful.values() if module not in attention]
    _refuse(
        architecture,
        {
            **dict.fromkeys(others, True),
            **{f"attention with {name}": True for each in attention for name in each.impl.others},
            "ALiBi": any(each.impl.alibi for each in attention),
            "attention that is not causal": any(each.attn_type != "decoder" for each in attention),
            "layers that share their keys": any(a.kv_sharing_target_layer_name for a in attention),
            "values of another size than keys": any(
                a.head_size_v != a.head_size for a in attention
            ),
        },
    )
    shapes = {(a.num_heads, a.num_kv_heads, a.head_size, a.impl.cap) for a in attention}
    mixtures = [module for module in model.modules() if isinstance(module, MoERunner)]
    sizes = {(m.routed_experts.w2_weight.shape, m.moe_config.experts_per_token) for m in mixtures}
    _refuse(
        architecture,
        {
            "other than one attention in each layer": [*map(layer_of, stateful)]
            != [*range(layers)],
            "layers whose heads differ": len(shapes) > 1,
            "heads of an odd size": attention and attention[0].head_size % 2,
            "layers whose experts differ": len(sizes) > 1,
            **{fault: True for each in mixtures for fault in _faults_of_mixture(each)},
            **{
                f"weights that {type(module).__name__} rearranges after loading": True
                for module in model.modules()
                if hasattr(module, "process_weights_after_loading")
                and not isinstance(module, Attention | MoERunner | UnquantizedFusedMoEMethod)
            },
        },
    )


def _faults_of_mixture(runner: Any) -> list[str]:
    config = runner.moe_config
    router = runner.router
    routed = isinstance(router, CPURouter) and router.scoring_func in ("softmax", "sigmoid")
    faults = {
        f"experts with {config.activation.value}": config.activation.value != "silu",
        "experts with a clamped activation": config.swiglu_limit is not None,
        "experts with biases": config.has_bias,
        "experts whose inputs are gated": runner.routed_experts.apply_router_weight_on_input,
        "an unusual router": not routed or config.has_hash_routing or runner.shared_expert_gate,
    }
    return [fault for fault, found in faults.items() if found]


def _refuse(architecture: str, features: dict[str, Any]) -> None:
    if found := [feature for feature, present in features.items() if present]:
        raise CheckpointError(
            f"{architecture} has {' and '.join(found)}, which Sliceway cannot run"
        )

"""EAGLE-3 heads: one decoder layer that drafts from the hidden states of another model.

They are published in two forms: that of EAGLE's authors and SpecForge, which is Llama's config with
a few more keys, and that of the speculators library, which holds such a config within its own.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from workers.errors import CheckpointError
from workers.specs.architectures import translate_config
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, Eagle, ModelConfig

_Count = Annotated[int, msgspec.Meta(gt=0)]


class _Options(msgspec.Struct):
    draft_vocab_size: _Count | None = None
    target_hidden_size: _Count | None = None
    eagle_aux_hidden_state_layer_ids: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_output: bool = False
    logit_scale: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    use_aux_hidden_state: bool = True
    fc_norm: bool = False


def is_eagle(raw: Mapping[str, Any]) -> bool:
    named = f"{raw.get('architectures')} {raw.get('speculators_model_type')}"
    return "draft_vocab_size" in raw or "eagle3" in named.lower()


def translate_eagle(
    raw: Mapping[str, Any], names: Collection[str], target: ModelConfig
) -> ModelConfig:
    """`names` are those of the checkpoint's tensors, if it has any."""
    if target.vllm is not None:
        raise CheckpointError(
            f"EAGLE-3 needs hidden states that only Sliceway's own models give, and "
            f"{target.architecture} runs as vLLM's. Use n-gram lookup or a draft model."
        )
    base, own = _read(raw)
    if base.num_layers != 1 or own.fc_norm or not own.use_aux_hidden_state:
        raise CheckpointError(
            "only EAGLE-3 heads of one layer, with use_aux_hidden_state and without fc_norm, are "
            "supported"
        )
    has_embedding = any(name.endswith("embed_tokens.weight") for name in names)
    widths = [own.target_hidden_size or base.hidden_size]
    widths += [] if has_embedding else [base.hidden_size]
    if set(widths) != {target.hidden_size} or base.vocab_size != target.vocab_size:
        raise CheckpointError(
            f"it is for a model of width {widths[-1]} with {base.vocab_size} tokens, and this one "
            f"has {target.hidden_size} and {target.vocab_size}"
        )
    layers = target.num_layers
    taps = sorted(own.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
    if not 0 <= taps[0] <= taps[-1] <= layers:
        raise CheckpointError(f"it reads the layers {taps}, and the model has {layers}")
    vocab_size = own.draft_vocab_size or base.vocab_size
    eagle = Eagle(
        taps=tuple(taps),
        target_hidden_size=target.hidden_size,
        target_vocab_size=target.vocab_size,
        has_embedding=has_embedding,
        has_token_map=vocab_size != target.vocab_size or "d2t" in names,
        norm_before_fc=own.norm_before_fc,
        norm_before_residual=own.norm_before_residual,
        norm_output=own.norm_output,
    )
    return replace(
        base,
        architecture="EAGLE-3",
        vocab_size=vocab_size,
        multipliers=replace(base.multipliers, logits=own.logit_scale),
        eagle=eagle,
        embedding_tensor=EMBEDDING_TENSOR,
        head_tensor=HEAD_TENSOR,
    )


def _read(raw: Mapping[str, Any]) -> tuple[ModelConfig, _Options]:
    layer, nested = raw.get("transformer_layer_config"), raw.get("eagle_config")
    options = {**raw, **(nested if isinstance(nested, dict) else {})}
    if isinstance(layer, dict):
        options.setdefault("norm_before_residual", True)
    else:
        layer = raw
    if layer.get("model_type", "llama") not in ("llama", "qwen3"):
        raise CheckpointError(f"its layer is of type {layer['model_type']!r}, not llama or qwen3")
    try:
        own = msgspec.convert(options, _Options)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {error}") from error
    return translate_config({"model_type": "llama", **layer, "architectures": None}), own

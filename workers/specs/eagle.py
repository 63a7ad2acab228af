"""EAGLE-3 heads: one decoder layer that drafts from the hidden states of another model.

They are published in two forms: that of EAGLE's authors, SpecForge and NVIDIA's ModelOpt, which is
Llama's config with a few more keys, and that of the speculators library, which holds such a config
within its own.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated

import msgspec

from workers.errors import CheckpointError
from workers.specs.architectures import translate_config
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, Eagle, ModelConfig
from workers.specs.hub_config import Count, Raw, read_keys
from workers.specs.mixers import AttentionSpec

logger = logging.getLogger(__name__)

_LAYER_TYPES = ("llama", "qwen2", "qwen3")
# Of the tools that write an `eagle_config`, only ModelOpt puts these there.
_MODELOPT_KEYS = {"use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm"}


class _LayerIds(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None


class _Window(msgspec.Struct):
    sliding_window: Count | None = None


class _Options(msgspec.Struct):
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_output: bool = False
    logit_scale: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    use_aux_hidden_state: bool = True
    fc_norm: bool = False


def is_eagle(raw: Raw) -> bool:
    named = f"{raw.get('architectures')} {raw.get('speculators_model_type')}"
    return "draft_vocab_size" in raw or "eagle3" in named.lower()


def translate_eagle(raw: Raw, names: Collection[str], target: ModelConfig) -> ModelConfig:
    """The config of a head for `target`. `names` are those of its tensors, if it has any."""
    if target.vllm is not None:
        raise CheckpointError(
            f"EAGLE-3 needs hidden states that only Sliceway's own models give, and "
            f"{target.architecture} runs as vLLM's. Use n-gram lookup or a draft model."
        )
    base, own = _read(raw, names)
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
    taps = _taps(raw, layers)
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
        # It attends by a token's embedding and a hidden state, side by side.
        base.with_blocks(AttentionSpec, input_size=2 * base.hidden_size),
        architecture="EAGLE-3",
        vocab_size=vocab_size,
        logit_scale=own.logit_scale,
        eagle=eagle,
        embedding_tensor=EMBEDDING_TENSOR,
        head_tensor=HEAD_TENSOR,
    )


def _taps(raw: Raw, layers: int) -> list[int]:
    """The target's layers whose inputs the head was trained on.

    speculators and vLLM name a hidden state by the layer that takes it, at the top of the config.
    SpecForge names it by the layer that gives it, in `eagle_config`; but others, NVIDIA among them,
    put ids of the first kind there too.
    """
    nested = _nested(raw)
    top_ids, nested_ids = (
        sorted(read_keys(keys, _LayerIds).eagle_aux_hidden_state_layer_ids or ())
        for keys in (raw, nested)
    )
    ids = top_ids or nested_ids
    usual = [2, layers // 2, layers - 3]
    if not ids:
        return sorted(usual)
    shifted = [each + 1 for each in ids]
    if ids != nested_ids or nested.keys() & _MODELOPT_KEYS:
        taps, is_certain = ids, shifted != usual
    elif ids == usual or ids[-1] == layers:  # No layer has that number, so it is no output.
        taps, is_certain = ids, True
    else:  # Nearly every head reads the input of layer 2, which is the output of layer 1.
        taps, is_certain = ids if ids[0] == 2 else shifted, ids[0] == 1
    if not is_certain:
        logger.warning(
            "The EAGLE-3 head's eagle_aux_hidden_state_layer_ids, %s, may mean those layers' "
            "inputs or their outputs. It gets the inputs of the layers %s. If few draft tokens "
            "are accepted, have that key only at the top level of its config.json, as %s.",
            ids,
            taps,
            shifted if taps == ids else ids,
        )
    return taps


def _nested(raw: Raw) -> Raw:
    nested = raw.get("eagle_config")
    return nested if isinstance(nested, dict) else {}


def _read(raw: Raw, names: Collection[str]) -> tuple[ModelConfig, _Options]:
    """The head's layer, and the keys that only heads have."""
    options = {**raw, **_nested(raw)}
    layer = raw.get("transformer_layer_config")
    if isinstance(layer, dict):
        options.setdefault("norm_before_residual", True)
    else:
        layer = raw
    layer_type = layer.get("model_type", "llama")
    if layer_type not in _LAYER_TYPES:
        raise CheckpointError(f"its layer is of type {layer_type!r}, not {', '.join(_LAYER_TYPES)}")

    base = translate_config({**layer, "model_type": layer_type, "architectures": None})
    # Llama has no window, but a head of its type may. Only Qwen's types have a switch for it.
    is_switched_on = layer_type == "llama" or layer.get("use_sliding_window", True)
    if layer.get("layer_types") == ["sliding_attention"] and is_switched_on:
        base = base.with_blocks(AttentionSpec, window=read_keys(layer, _Window).sliding_window)
    if names and (layer is raw or layer_type == "qwen2"):
        base = _with_stored_parts(base, names)
    return base, read_keys(options, _Options)


def _with_stored_parts(base: ModelConfig, names: Collection[str]) -> ModelConfig:
    """With the biases and norms that are stored, since trainers copy the target's config."""

    def has(tensor: str) -> bool:
        return any(name.endswith(tensor) for name in names)

    return base.with_blocks(
        AttentionSpec,
        qkv_bias=has("q_proj.bias"),
        out_bias=has("o_proj.bias"),
        qk_norm=has("q_norm.weight"),
    )

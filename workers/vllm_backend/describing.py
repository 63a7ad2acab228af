"""Asks vLLM what a model is made of, and refuses what would run wrongly. The planner runs it."""

import contextlib
import json
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_pp
from vllm.model_executor.models.registry import ModelRegistry

from workers.errors import CheckpointError, ServingError
from workers.specs.config import HEAD_TENSOR, ModelConfig, VllmModel
from workers.specs.layers import ExpertsSpec, LayerSpec, MlpSpec, NormSpec
from workers.specs.matching import some
from workers.specs.mixers import AttentionSpec
from workers.specs.parameters import Parameter
from workers.specs.rope import Rope
from workers.vllm_backend import internals, weights
from workers.vllm_backend.weights import Copy, Describer, layer_of, memory_of, record_loading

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


Shapes = Mapping[str, tuple[int, ...]]


def describe(raw: dict[str, Any], shapes: Shapes | None) -> ModelConfig:
    """The config of vLLM's model. Without the checkpoint's `shapes`, it uses transformers'."""
    name = ", ".join(map(str, raw.get("architectures") or [raw.get("model_type")]))
    try:
        return _describe(name, raw, shapes)
    except ServingError:
        raise
    except Exception as error:  # Models raise whatever they like.
        # Its list of all that it supports would bury the cause.
        cause = str(error).partition("Supported architectures:")[0].strip()[:1000]
        raise CheckpointError(
            f"vLLM cannot load {name}: {type(error).__name__}: {cause}"
        ) from error


def _describe(architecture: str, raw: dict[str, Any], shapes: Shapes | None) -> ModelConfig:
    # vLLM sees a plain model, because quantized matrices are ours to hold.
    raw = {k: v for k, v in raw.items() if k not in ("quantization_config", "compression_config")}
    check_raw_config(architecture, raw)
    described = internals.read_config(raw)
    check_config(architecture, described)
    tied = getattr(described.hf_text_config, "tie_word_embeddings", False)
    if tied and shapes and HEAD_TENSOR in shapes:
        raw["tie_word_embeddings"] = False  # Like transformers, we use both if both are stored.
        described = internals.read_config(raw)
    model = internals.Built(described).model
    vocab_size = described.get_vocab_size()
    check_modules(architecture, model, described.get_total_num_hidden_layers())

    shapes = shapes or _shapes_in_transformers(described)
    heads = [m for m in model.modules() if isinstance(m, ParallelLMHead)]
    # A model without a head multiplies by its embedding, of which a tied head is a copy.
    offered = {n: shape for n, shape in shapes.items() if heads or not tied or n != HEAD_TENSOR}
    copies = record_loading(model, offered)
    describer = Describer(shapes)
    used = {copy.source for own in copies.values() for copy in own}
    check_skipped(architecture, offered.keys() - used, described)
    attention = [module for module in model.modules() if isinstance(module, Attention)]
    first: list[Parameter] = []
    last: list[Parameter] = []
    layers: list[list[Parameter]] = [[] for _ in attention]
    names: dict[str, str] = {}
    for name, module, parameter in _parameters(model, vocab_size, copies, describer):
        names[name] = parameter.name
        if parameter.layer is not None:
            layers[parameter.layer].append(parameter)
        elif isinstance(module, ParallelLMHead):
            last.append(parameter)
        elif isinstance(module, VocabParallelEmbedding | torch.nn.Embedding):
            first.append(parameter)
        else:  # It is small, and only running the model would show which end uses it.
            first.append(parameter)
            last.append(parameter)
    if not heads:
        last += [p for p in first if p not in last and p.is_matrix]

    pipelines = bool(supports_pp(model))
    carried = model.make_empty_intermediate_tensors(1, torch.float32, "cpu") if pipelines else {}
    buffers = {memory_of(b): b.nbytes for b in model.buffers() if memory_of(b) not in copies}
    hidden_size = described.get_hidden_size()
    mlp_size = getattr(described.hf_text_config, "intermediate_size", None) or 4 * hidden_size
    mixtures = _mixtures(model)
    own = attention[0]
    mixer = AttentionSpec(
        own.num_heads, own.num_kv_heads, own.head_size, Rope(()), None, own.impl.scale, own.impl.cap
    )
    specs = tuple(
        LayerSpec(
            replace(mixer, window=each.sliding_window),
            mixtures.get(number, MlpSpec(mlp_size)),
            NormSpec(1e-6),
        )
        for number, each in enumerate(attention)
    )
    return ModelConfig(
        architecture=architecture,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=described.max_model_len,
        layers=specs,
        vllm=VllmModel(
            config=json.dumps(raw),
            first=tuple(first),
            layers=tuple(map(tuple, layers)),
            last=tuple(last),
            names=names,
            cuts={name: (shape, tuple(describer.cuts[name])) for name, shape in shapes.items()},
            carried={key: tuple(tensor.shape[1:]) for key, tensor in carried.items()},
            head_inputs=heads[0].embedding_dim if heads else hidden_size,
            buffer_bytes=sum(buffers.values()),
            mlp_size=mlp_size,
        ),
    )


def _parameters(
    model: Any, vocab_size: int, copies: Mapping[int, list[Copy]], describer: Describer
) -> Iterator[tuple[str, Any, Parameter]]:
    """Each parameter with vLLM's name and module. A tied one comes under each of its names."""
    seen: dict[int, Parameter] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        loaded = [
            pair for pair in module.named_buffers(recurse=False) if memory_of(pair[1]) in copies
        ]
        for leaf, tensor in (*module.named_parameters(recurse=False), *loaded):
            name = f"{prefix}.{leaf}".lstrip(".")
            memory = memory_of(tensor)
            if memory not in seen:
                own = copies.get(memory, [])
                cut = weights.cut_of(prefix, module, vocab_size)
                if isinstance(module, RoutedExperts) and tensor.ndim == 3:
                    parts = describer.experts(name, tensor.shape, own)
                elif cut and leaf == "weight":
                    parts = describer.matrix(name, module, cut, own)
                else:
                    size = vocab_size if cut == "vocabulary" else tensor.numel()
                    parts = describer.flat(name, size, own)
                seen[memory] = Parameter(name, parts, weights.layer_of(name))
            yield name, module, seen[memory]


def _mixtures(model: Any) -> dict[int | None, ExpertsSpec]:
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, MoERunner):
            count, _, size = module.routed_experts.w2_weight.shape
            per_token = module.moe_config.experts_per_token
            found[weights.layer_of(name)] = ExpertsSpec(count, per_token, size)
    return found


def _shapes_in_transformers(described: Any) -> Shapes:
    config = type(described.hf_config).from_dict(described.hf_config.to_dict())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # Of a tied pair, the head is left out, as it is from a checkpoint.
    tied = model.all_tied_weights_keys
    return {name: tuple(t.shape) for name, t in model.state_dict().items() if name not in tied}


if __name__ == "__main__":
    answer: ModelConfig | ServingError
    with contextlib.redirect_stdout(sys.stderr):
        try:
            answer = describe(*pickle.load(sys.stdin.buffer))
        except ServingError as error:
            answer = error
    with open(sys.argv[1], "wb") as file:
        pickle.dump(answer, file)

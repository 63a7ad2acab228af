"""Asks vLLM what a model is made of. The planner runs this as a program."""

import contextlib
import json
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import supports_pp

from workers.errors import CheckpointError, ServingError
from workers.specs.config import HEAD_TENSOR, ModelConfig, VllmModel
from workers.specs.layers import ExpertsSpec, LayerSpec, MlpSpec, NormSpec
from workers.specs.mixers import AttentionSpec
from workers.specs.parameters import Parameter
from workers.specs.rope import Rope
from workers.vllm_backend import internals, refusals, weights
from workers.vllm_backend.weights import Copy, Describer, memory_of, record_loading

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
    refusals.check_raw_config(architecture, raw)
    described = internals.read_config(raw)
    refusals.check_config(architecture, described)
    tied = getattr(described.hf_text_config, "tie_word_embeddings", False)
    if tied and shapes and HEAD_TENSOR in shapes:
        raw["tie_word_embeddings"] = False  # Like transformers, we use both if both are stored.
        described = internals.read_config(raw)
    model = internals.Built(described).model
    vocab_size = described.get_vocab_size()
    refusals.check_modules(architecture, model, described.get_total_num_hidden_layers())

    shapes = shapes or _shapes_in_transformers(described)
    heads = [m for m in model.modules() if isinstance(m, ParallelLMHead)]
    # A model without a head multiplies by its embedding, of which a tied head is a copy.
    offered = {n: shape for n, shape in shapes.items() if heads or not tied or n != HEAD_TENSOR}
    copies = record_loading(model, offered)
    describer = Describer(shapes)
    used = {copy.source for own in copies.values() for copy in own}
    refusals.check_skipped(architecture, offered.keys() - used, described)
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

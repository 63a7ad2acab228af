"""A model's parameters in the order in which they are loaded, and what each stage holds of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from workers.specs.config import Eagle, ModelConfig
from workers.specs.mixers import AttentionSpec
from workers.specs.parameters import Parameter
from workers.specs.tensors import STORED_INTEGERS, Features, Tensor

HEAD_MODULE = "lm_head"


def stage_parameters(config: ModelConfig, layers: range) -> list[Parameter]:
    """What the stage with these layers holds. This order is the canonical load order."""
    first, last = end_parameters(config)
    parameters = list(first) if layers.start == 0 else []
    held, of_layers = {parameter.parts for parameter in parameters}, layer_parameters(config)
    for layer in layers:
        parameters += of_layers[layer]
    if layers.stop == config.num_layers:
        parameters += (parameter for parameter in last if parameter.parts not in held)
        held |= {parameter.parts for parameter in last}
        parameters += (p for p in first if config.lends_embedding and p.parts not in held)
    return parameters


def stage_tensors(config: ModelConfig, layers: range) -> Iterator[Tensor]:
    """Every tensor that the stage loads, by its own name."""
    for parameter in stage_parameters(config, layers):
        tensors = parameter.tensors
        for expert in parameter.experts:
            yield from (tensor.of_expert(expert) for tensor in tensors)


@lru_cache(maxsize=8)
def layer_parameters(config: ModelConfig) -> tuple[tuple[Parameter, ...], ...]:
    """Each layer's parameters. The planner asks again for each layout that it tries."""
    if config.vllm is None:
        return tuple(tuple(own.weights(config.describer(n))) for n, own in enumerate(config.layers))
    return tuple(
        (
            *(_quantized(config, each, [part.module for part in each.parts]) for each in own),
            *config.blocks(AttentionSpec)[n].scale_weights(config.describer(n)),
        )
        for n, own in enumerate(config.vllm.layers)
    )


def end_parameters(config: ModelConfig) -> tuple[Sequence[Parameter], Sequence[Parameter]]:
    """What the first stage holds beside its layers, and what the last does."""
    if config.vllm is not None:
        first, last = config.vllm.first, config.vllm.last
    else:
        own = config.describer(None)
        table = (config.vocabulary, own.hidden)
        first = (Parameter("embedding", (Tensor(config.embedding_tensor, table),)),)
        first = tuple(_eagle_inputs(config, config.eagle)) if config.eagle else first
        final = config.layers[-1].residual.weights(own, "final", [config.names.before_head])
        last = (*final, Parameter("head", (Tensor(config.head_tensor, table),)))
    # One stage holds a tied table once, and more stages must give the same tokens. So it is
    # quantized as the head is, wherever it stands.
    heads = {each.parts for each in last if each.parts[0].is_vocabulary}

    def finished(parameters: Sequence[Parameter]) -> list[Parameter]:
        return [_quantized(config, p, [HEAD_MODULE]) if p.parts in heads else p for p in parameters]

    return finished(first), finished(last)


def _quantized(config: ModelConfig, parameter: Parameter, modules: Sequence[str]) -> Parameter:
    if not parameter.is_matrix:
        return parameter
    return replace(parameter, method=config.quantization.method(modules))


def _eagle_inputs(config: ModelConfig, eagle: Eagle) -> Iterator[Parameter]:
    own, tapped = config.describer(None), Features(len(eagle.taps) * eagle.target_hidden_size)
    if eagle.has_embedding:
        table = (Features(eagle.target_vocab_size, split=True), own.hidden)
        yield Parameter("embedding", (Tensor(config.embedding_tensor, table),))
    if eagle.norm_before_fc:
        yield own.norm("fc_norm", "input_norm", tapped)
    yield Parameter("fc", (Tensor("model.fc.weight", (own.hidden, tapped)),))
    if eagle.has_token_map:  # What to add to each of its own ids, to get the target's.
        offsets = Tensor("d2t", (Features(config.vocab_size),), dtypes=STORED_INTEGERS)
        yield Parameter("token_map", (offsets,))
    yield own.norm("hidden_norm", "layers.0.hidden_norm", own.hidden)

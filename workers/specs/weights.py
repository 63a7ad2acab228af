"""Each weight, described once: its name in the checkpoint and its logical axes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from workers.specs.config import Eagle, ModelConfig
from workers.specs.hybrid_weights import hybrid_layer, mixer
from workers.specs.parameters import Describer, with_scheme
from workers.specs.tensors import Axis, Features, Parameter, Tensor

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


def stage_tensors(config: ModelConfig, layers: range) -> Iterator[tuple[Tensor, bool]]:
    """Every tensor by its own name, and whether it is stored in fp8."""
    for parameter in stage_parameters(config, layers):
        for expert in parameter.experts(config):
            yield from ((t.of_expert(expert), bool(parameter.scales)) for t in parameter.parts)
            yield from ((t.of_expert(expert), False) for t in parameter.scales)


@lru_cache(maxsize=8)
def layer_parameters(config: ModelConfig) -> tuple[tuple[Parameter, ...], ...]:
    """By layer. The planner asks again for each layout that it tries."""
    if config.vllm is None:
        return tuple(tuple(_layer(config, layer)) for layer in range(config.num_layers))
    return tuple(
        (*(with_scheme(config, each) for each in own), *_kv_scales(config, layer))
        for layer, own in enumerate(config.vllm.layers)
    )


def end_parameters(config: ModelConfig) -> tuple[Sequence[Parameter], Sequence[Parameter]]:
    """What the first stage holds beside its layers, and what the last does."""
    if config.vllm is not None:
        first, last = config.vllm.first, config.vllm.last
    else:
        table = (Axis.VOCAB, Axis.HIDDEN)
        first = (Parameter("embedding", (Tensor(config.embedding_tensor, table),)),)
        first = tuple(_eagle_inputs(config, config.eagle)) if config.eagle else first
        own = Describer(config, None)
        last = (own.norm("final_norm", "norm", Axis.HIDDEN),)
        if config.hybrid:
            last = tuple(mixer(own, config.hybrid, "final", "hyper_connection_mixer"))
        last = (*last, Parameter("head", (Tensor(config.head_tensor, table),)))
    # One stage holds a tied table once, and more stages must give the same tokens. So it is
    # quantized as the head is, wherever it stands.
    heads = {each.parts for each in last if each.is_matrix and Axis.VOCAB in each.parts[0].axes}

    def finished(parameters: Sequence[Parameter]) -> list[Parameter]:
        return [with_scheme(config, p, HEAD_MODULE) if p.parts in heads else p for p in parameters]

    return finished(first), finished(last)


def _eagle_inputs(config: ModelConfig, eagle: Eagle) -> Iterator[Parameter]:
    tapped = Features(len(eagle.taps) * eagle.target_hidden_size)
    if eagle.has_embedding:
        table = (Features(eagle.target_vocab_size, split=True), Axis.HIDDEN)
        yield Parameter("embedding", (Tensor(config.embedding_tensor, table),))
    if eagle.norm_before_fc:
        yield Parameter("fc_norm", (Tensor("model.input_norm.weight", (tapped,)),))
    yield Parameter("fc", (Tensor("model.fc.weight", (Axis.HIDDEN, tapped)),))
    if eagle.has_token_map:  # What to add to each of its own ids, to get the target's.
        offsets = Tensor("d2t", (Features(config.vocab_size),), integers=True)
        yield Parameter("token_map", (offsets,))


def _kv_scales(config: ModelConfig, layer: int) -> Iterator[Parameter]:
    if kv := config.kv_scales:
        block = (config.head_dim if kv.per_head else None,)
        # One tensor may serve for both.
        for stored, name in {kv.values: "v_scale", kv.keys: "k_scale"}.items():
            tensor = Tensor(f"model.layers.{layer}.{stored}", (Axis.KV,), block)
            yield Parameter(name, (tensor,), layer)


def _layer(config: ModelConfig, layer: int) -> Iterator[Parameter]:
    if config.hybrid:
        yield from hybrid_layer(config, config.hybrid, layer)
        return
    own = Describer(config, layer)
    qkv = {"self_attn.q_proj": Axis.QUERY, "self_attn.k_proj": Axis.KV, "self_attn.v_proj": Axis.KV}
    yield own.norm("attention_norm", "input_layernorm", Axis.HIDDEN)
    if config.eagle:  # It attends by a token's embedding and a hidden state, side by side.
        yield own.norm("hidden_norm", "hidden_norm", Axis.HIDDEN)
    attended = Features(2 * config.hidden_size) if config.eagle else Axis.HIDDEN
    yield from own.linear("qkv", qkv, attended, config.qkv_bias)
    if config.qk_norm:
        yield own.norm("q_norm", "self_attn.q_norm", Axis.HEAD)
        yield own.norm("k_norm", "self_attn.k_norm", Axis.HEAD)
    yield from _kv_scales(config, layer)
    yield from own.linear("out", {"self_attn.o_proj": Axis.HIDDEN}, Axis.QUERY, config.out_bias)
    yield own.norm("mlp_norm", "post_attention_layernorm", Axis.HIDDEN)
    yield from (
        own.mixture() if config.experts and layer in config.experts.layers else own.mlp("mlp")
    )

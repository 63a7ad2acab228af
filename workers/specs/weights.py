"""Each weight, described once: its name in the checkpoint and its logical axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache

from workers.specs.config import ModelConfig
from workers.specs.quantization import Scheme

HEAD_MODULE = "lm_head"


class Axis(Enum):
    HIDDEN = auto()
    VOCAB = auto()
    MLP = auto()
    QUERY = auto()  # All query heads, one after another.
    KV = auto()  # All key heads, or all value heads.
    HEAD = auto()  # The features of one head.
    EXPERTS = auto()  # The router's outputs.
    EXPERT_MLP = auto()

    def size(self, config: ModelConfig) -> int:
        experts = config.experts
        return {
            Axis.HIDDEN: config.hidden_size,
            Axis.VOCAB: config.vocab_size,
            Axis.MLP: config.mlp_size,
            Axis.QUERY: config.num_heads * config.head_dim,
            Axis.KV: config.num_kv_heads * config.head_dim,
            Axis.HEAD: config.head_dim,
            Axis.EXPERTS: experts.count if experts else 0,
            Axis.EXPERT_MLP: experts.mlp_size if experts else 0,
        }[self]


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint: a vector, or a matrix of [output, input] features."""

    name: str  # With {} where an expert's number goes.
    axes: tuple[Axis, ...]
    # In a tensor of scales: the features of each axis that share an element; None is all.
    block: tuple[int | None, ...] = ()

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def shape(self, config: ModelConfig) -> tuple[int, ...]:
        sizes = tuple(axis.size(config) for axis in self.axes)
        if not self.block:
            return sizes
        return tuple(-(-n // (each or n)) for n, each in zip(sizes, self.block, strict=True))

    def of_expert(self, expert: int | None) -> "Tensor":
        return self if expert is None else replace(self, name=self.name.format(expert))


@dataclass(frozen=True)
class Parameter:
    """An array of our model: one tensor, or several fused along their output features."""

    name: str
    parts: tuple[Tensor, ...]
    layer: int | None = None
    scheme: Scheme | None = None
    scales: tuple[Tensor, ...] = ()  # One for each part, if the checkpoint has them in fp8.

    @property
    def is_matrix(self) -> bool:
        """Norm weights and biases are tiny and sensitive, so they are never narrowed."""
        return len(self.parts[0].axes) == 2

    @property
    def per_expert(self) -> bool:
        return Axis.EXPERT_MLP in self.parts[0].axes

    def experts(self, config: ModelConfig) -> tuple[int | None, ...]:
        return tuple(range(Axis.EXPERTS.size(config))) if self.per_expert else (None,)


def stage_parameters(config: ModelConfig, layers: range) -> list[Parameter]:
    """What the stage with these layers holds. This order is the canonical load order."""
    first, last = layers.start == 0, layers.stop == config.num_layers
    head = _matrix(config, "head", {HEAD_MODULE: Axis.VOCAB}, Axis.HIDDEN, None)
    head = replace(head, parts=(replace(head.parts[0], name=config.head_tensor),))
    tied = config.head_tensor == config.embedding_tensor
    parameters = []
    if first and tied:
        # One stage holds a single table for both, and more stages must give the same tokens.
        parameters.append(replace(head, name="embedding"))
    elif first:
        table = Tensor(config.embedding_tensor, (Axis.VOCAB, Axis.HIDDEN))
        parameters.append(Parameter("embedding", (table,)))
    of_layers = layer_parameters(config)
    for layer in layers:
        parameters += of_layers[layer]
    if last:
        parameters.append(Parameter("final_norm", (Tensor("model.norm.weight", (Axis.HIDDEN,)),)))
        if not (first and tied):
            parameters.append(head)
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
    return tuple(tuple(_layer(config, layer)) for layer in range(config.num_layers))


def _layer(config: ModelConfig, layer: int) -> Iterator[Parameter]:
    prefix = f"model.layers.{layer}"

    def norm(name: str, module: str, axis: Axis) -> Parameter:
        return Parameter(name, (Tensor(f"{prefix}.{module}.weight", (axis,)),), layer)

    def linear(name: str, outputs: dict[str, Axis], inputs: Axis, bias: bool) -> list[Parameter]:
        outputs = {f"{prefix}.{module}": axis for module, axis in outputs.items()}
        weight = _matrix(config, name, outputs, inputs, layer)
        biases = (Tensor(f"{module}.bias", (axis,)) for module, axis in outputs.items())
        return [weight, Parameter(f"{name}_bias", tuple(biases), layer)] if bias else [weight]

    qkv = {"self_attn.q_proj": Axis.QUERY, "self_attn.k_proj": Axis.KV, "self_attn.v_proj": Axis.KV}
    yield norm("attention_norm", "input_layernorm", Axis.HIDDEN)
    yield from linear("qkv", qkv, Axis.HIDDEN, config.qkv_bias)
    if config.qk_norm:
        yield norm("q_norm", "self_attn.q_norm", Axis.HEAD)
        yield norm("k_norm", "self_attn.k_norm", Axis.HEAD)
    if kv := config.kv_scales:
        block = (config.head_dim if kv.per_head else None,)
        # One tensor may serve for both.
        for stored, name in {kv.values: "v_scale", kv.keys: "k_scale"}.items():
            yield Parameter(name, (Tensor(f"{prefix}.{stored}", (Axis.KV,), block),), layer)
    yield from linear("out", {"self_attn.o_proj": Axis.HIDDEN}, Axis.QUERY, config.out_bias)
    yield norm("mlp_norm", "post_attention_layernorm", Axis.HIDDEN)
    if (experts := config.experts) and layer in experts.layers:
        gate, up, down = (f"{experts.module}.experts.{{}}.{name}" for name in experts.projections)
        router = {f"{experts.module}.{experts.router}": Axis.EXPERTS}
        yield from linear("router", router, Axis.HIDDEN, False)
        yield from linear("gate_up", dict.fromkeys((gate, up), Axis.EXPERT_MLP), Axis.HIDDEN, False)
        yield from linear("down", {down: Axis.HIDDEN}, Axis.EXPERT_MLP, False)
    else:
        gate_up = {"mlp.gate_proj": Axis.MLP, "mlp.up_proj": Axis.MLP}
        yield from linear("gate_up", gate_up, Axis.HIDDEN, config.mlp_bias)
        yield from linear("down", {"mlp.down_proj": Axis.HIDDEN}, Axis.MLP, config.mlp_bias)


def _matrix(
    config: ModelConfig, name: str, outputs: Mapping[str, Axis], inputs: Axis, layer: int | None
) -> Parameter:
    quantization, modules = config.quantization, list(outputs)
    parts = tuple(Tensor(f"{module}.weight", (axis, inputs)) for module, axis in outputs.items())
    # A router is tiny, and a small error in it picks another expert. So no rule applies to it.
    routes = Axis.EXPERTS in parts[0].axes
    scheme = quantization.stored_scheme(modules[0]) if routes else quantization.scheme(modules)
    scales: tuple[Tensor, ...] = ()
    if (stored := quantization.stored) and quantization.is_stored(modules[0]):
        scales = tuple(
            Tensor(f"{p.module}.{stored.scale_name}", p.axes, stored.block) for p in parts
        )
    return Parameter(name, parts, layer, scheme, scales)

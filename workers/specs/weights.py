"""Each weight, described once: its name in the checkpoint and its logical axes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from workers.checkpoint.headers import STORED_DTYPES, StoredTensor
from workers.errors import CheckpointError
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, ModelConfig


class Axis(Enum):
    HIDDEN = auto()
    VOCAB = auto()
    MLP = auto()
    QUERY = auto()  # All query heads, one after another.
    KV = auto()  # All key heads, or all value heads.
    HEAD = auto()  # The features of one head.

    def size(self, config: ModelConfig) -> int:
        return {
            Axis.HIDDEN: config.hidden_size,
            Axis.VOCAB: config.vocab_size,
            Axis.MLP: config.mlp_size,
            Axis.QUERY: config.num_heads * config.head_dim,
            Axis.KV: config.num_kv_heads * config.head_dim,
            Axis.HEAD: config.head_dim,
        }[self]


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint: a vector, or a matrix of [output, input] features."""

    name: str
    axes: tuple[Axis, ...]

    def shape(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple(axis.size(config) for axis in self.axes)


@dataclass(frozen=True)
class Parameter:
    """An array of our model: one tensor, or several fused along their output features."""

    name: str
    parts: tuple[Tensor, ...]
    layer: int | None = None

    @property
    def keeps_precision(self) -> bool:
        """Norm weights and biases are tiny and sensitive, so they are never narrowed."""
        return len(self.parts[0].axes) == 1


def stage_parameters(config: ModelConfig, layers: range) -> list[Parameter]:
    """What the stage with these layers holds. This order is the canonical load order."""
    table = (Axis.VOCAB, Axis.HIDDEN)
    first, last = layers.start == 0, layers.stop == config.num_layers
    parameters = []
    if first:
        parameters.append(Parameter("embedding", (Tensor(config.embedding_tensor, table),)))
    for layer in layers:
        parameters += _layer_parameters(config, layer)
    if last:
        parameters.append(Parameter("final_norm", (Tensor("model.norm.weight", (Axis.HIDDEN,)),)))
        if not (first and config.head_tensor == config.embedding_tensor):
            parameters.append(Parameter("head", (Tensor(config.head_tensor, table),)))
    return parameters


def stage_tensors(config: ModelConfig, layers: range) -> list[Tensor]:
    return [part for parameter in stage_parameters(config, layers) for part in parameter.parts]


def _layer_parameters(config: ModelConfig, layer: int) -> Iterator[Parameter]:
    prefix = f"model.layers.{layer}"

    def norm(name: str, module: str, axis: Axis) -> Parameter:
        return Parameter(name, (Tensor(f"{prefix}.{module}.weight", (axis,)),), layer)

    def linear(name: str, outputs: dict[str, Axis], inputs: Axis, bias: bool) -> list[Parameter]:
        weights = (Tensor(f"{prefix}.{m}.weight", (axis, inputs)) for m, axis in outputs.items())
        biases = (Tensor(f"{prefix}.{m}.bias", (axis,)) for m, axis in outputs.items())
        weight = Parameter(name, tuple(weights), layer)
        return [weight, Parameter(f"{name}_bias", tuple(biases), layer)] if bias else [weight]

    qkv = {"self_attn.q_proj": Axis.QUERY, "self_attn.k_proj": Axis.KV, "self_attn.v_proj": Axis.KV}
    gate_up = {"mlp.gate_proj": Axis.MLP, "mlp.up_proj": Axis.MLP}
    yield norm("attention_norm", "input_layernorm", Axis.HIDDEN)
    yield from linear("qkv", qkv, Axis.HIDDEN, config.qkv_bias)
    if config.qk_norm:
        yield norm("q_norm", "self_attn.q_norm", Axis.HEAD)
        yield norm("k_norm", "self_attn.k_norm", Axis.HEAD)
    yield from linear("out", {"self_attn.o_proj": Axis.HIDDEN}, Axis.QUERY, config.out_bias)
    yield norm("mlp_norm", "post_attention_layernorm", Axis.HIDDEN)
    yield from linear("gate_up", gate_up, Axis.HIDDEN, config.mlp_bias)
    yield from linear("down", {"mlp.down_proj": Axis.HIDDEN}, Axis.MLP, config.mlp_bias)


def bind_tied_tensors(config: ModelConfig, stored: Collection[str]) -> ModelConfig:
    """Points a tied embedding and head at what is stored.

    Like transformers, we use both tensors if both are there, and otherwise the one for both.
    """
    if config.head_tensor != config.embedding_tensor or HEAD_TENSOR not in stored:
        return config
    embedding = EMBEDDING_TENSOR if EMBEDDING_TENSOR in stored else HEAD_TENSOR
    return replace(config, embedding_tensor=embedding, head_tensor=HEAD_TENSOR)


def match_checkpoint(
    config: ModelConfig, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The tensors that the model uses. Any disagreement with the config is an error."""
    wanted = {t.name: t.shape(config) for t in stage_tensors(config, range(config.num_layers))}
    found = {name: stored[name] for name in wanted if name in stored}
    faults = {
        "missing tensors": [name for name in wanted if name not in stored],
        "unexpected tensors": sorted(
            name for name in stored if name not in wanted and not _is_rotary_buffer(name)
        ),
        "wrong shapes": [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name])}"
            for name, tensor in found.items()
            if tensor.shape != wanted[name]
        ],
        f"dtypes other than {', '.join(STORED_DTYPES)}": [
            f"{name} is {tensor.dtype}"
            for name, tensor in found.items()
            if tensor.dtype not in STORED_DTYPES
        ],
    }
    if report := [f"{kind}: {_some(items)}" for kind, items in faults.items() if items]:
        raise CheckpointError(
            f"the checkpoint does not match its {config.architecture} config. {'. '.join(report)}"
        )
    return found


def _is_rotary_buffer(name: str) -> bool:
    """Old checkpoints saved these; they follow from the config."""
    return "rotary_emb." in name and name.endswith(("inv_freq", "cos_cached", "sin_cached"))


def _some(items: list[str], shown: int = 6) -> str:
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return "; ".join(items[:shown]) + rest

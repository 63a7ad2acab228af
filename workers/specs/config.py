"""What a decoder looks like, in terms that no longer depend on the hub's config format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from workers.specs.quantization import Quantization
from workers.specs.tensors import Cut, Heads, Parameter

DType = Literal["bfloat16", "float32"]

EMBEDDING_TENSOR = "model.embed_tokens.weight"
HEAD_TENSOR = "lm_head.weight"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians per position, one for each pair of a head's features.
    amplitude: float = 1.0


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    mlp_size: int
    normalize: bool  # Whether the gates of a token's experts are scaled to add up to one.
    layers: frozenset[int]  # The others have a plain MLP.
    # The checkpoint's names.
    module: str = "mlp"
    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class KvScales:
    """The checkpoint's scales for an fp8 KV cache, by their names within a layer."""

    keys: str
    values: str
    per_head: bool


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # Of what attention and the MLP add.
    scores: float | None = None  # None is one over the root of the head size.
    cap: float | None = None  # Scores become `cap * tanh(score / cap)`.
    logits: float = 1.0


@dataclass(frozen=True)
class Eagle:
    """What sets an EAGLE-3 head apart from a decoder of one layer."""

    taps: tuple[int, ...]  # The target's layers whose inputs it reads, in order.
    target_hidden_size: int
    target_vocab_size: int
    has_embedding: bool  # Otherwise it uses the target's.
    has_token_map: bool
    norm_before_fc: bool
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True)
class DeltaNet:
    keys: Heads  # And queries.
    values: Heads
    taps: int  # Of the convolution before it.
    gate: Literal["sigmoid", "silu"]

    @property
    def qkv(self) -> tuple[Heads, Heads, Heads]:
        return self.keys, self.keys, self.values


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_dim: int
    ratio: int  # The tokens in a block.
    blocks: int  # How many a query attends to.


@dataclass(frozen=True)
class Tables:
    """Embeddings of hashed n-grams. A token reads one row for each head."""

    layers: tuple[int, ...]
    rows: tuple[int, ...]  # Of each of those layers' tables.
    width: int
    dtype: str  # As safetensors spells it.
    order: int  # The tokens of the longest n-gram.
    heads: int
    taps: int
    eos_id: int

    @property
    def rows_by_layer(self) -> dict[int, int]:
        return dict(zip(self.layers, self.rows, strict=True))

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "F8_E4M3"


@dataclass(frozen=True)
class Hybrid:
    """A decoder whose layers are recurrent or attend sparsely, over several residual streams."""

    recurrent: tuple[bool, ...]  # By layer.
    streams: int
    mix_rank: int
    delta_net: DeltaNet
    indexer: Indexer
    tables: Tables | None


@dataclass(frozen=True)
class VllmModel:
    """One of vLLM's models, as far as it can be known without torch."""

    config: str  # config.json, as vLLM is to see it.
    # Its parameters, not yet quantized. A small one, or a tied one, is at both ends.
    first: tuple[Parameter, ...] = field(hash=False)
    layers: tuple[tuple[Parameter, ...], ...] = field(hash=False)
    last: tuple[Parameter, ...] = field(hash=False)
    names: Mapping[str, str] = field(hash=False)  # The parameter that each of vLLM's names means.
    # Each stored tensor's shape, and our tensors in it.
    cuts: Mapping[str, tuple[tuple[int, ...], tuple[Cut, ...]]] = field(hash=False)
    # What a stage sends on, for each token. It is empty if the model cannot have stages.
    carried: Mapping[str, tuple[int, ...]] = field(hash=False)
    head_inputs: int
    buffer_bytes: int  # Rotary tables and the like, which every device holds.


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: Rope
    windows: tuple[int | None, ...]  # Each layer's sliding window; None attends to everything.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    multipliers: Multipliers = field(default_factory=Multipliers)
    quantization: Quantization = field(default_factory=Quantization)
    kv_scales: KvScales | None = None
    vllm: VllmModel | None = None  # If set, it has the layers, and this has what our kernels need.
    hybrid: Hybrid | None = None
    eagle: Eagle | None = None
    # What an EAGLE-3 head on the last stage needs of this model. Neither changes its output.
    taps: tuple[int, ...] = ()
    lends_embedding: bool = False
    # The two are the same name when the embedding is tied to the output head.
    embedding_tensor: str = EMBEDDING_TENSOR
    head_tensor: str = HEAD_TENSOR

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def tables(self) -> Tables | None:
        return self.hybrid.tables if self.hybrid else None

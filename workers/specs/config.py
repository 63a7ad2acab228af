"""What a decoder looks like, in terms that no longer depend on the hub's config format."""

from dataclasses import dataclass, field
from typing import Literal

from workers.specs.quantization import Quantization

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
    logits: float = 1.0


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
    # The two are the same name when the embedding is tied to the output head.
    embedding_tensor: str = EMBEDDING_TENSOR
    head_tensor: str = HEAD_TENSOR

    @property
    def num_layers(self) -> int:
        return len(self.windows)

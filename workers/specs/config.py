"""What a decoder looks like, in terms that no longer depend on the hub's config format."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["bfloat16", "float32"]

EMBEDDING_TENSOR = "model.embed_tokens.weight"
HEAD_TENSOR = "lm_head.weight"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians per position, one for each pair of a head's features.
    amplitude: float = 1.0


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
    # The two are the same name when the embedding is tied to the output head.
    embedding_tensor: str = EMBEDDING_TENSOR
    head_tensor: str = HEAD_TENSOR

    @property
    def num_layers(self) -> int:
        return len(self.windows)

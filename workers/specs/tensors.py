"""The terms in which weights are described."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from workers.specs.quantization import Scheme

if TYPE_CHECKING:
    from workers.specs.config import ModelConfig


class Axis(Enum):
    HIDDEN = auto()
    VOCAB = auto()
    MLP = auto()
    QUERY = auto()  # All query heads, one after another.
    KV = auto()  # All key heads, or all value heads.
    HEAD = auto()  # The features of one head.
    EXPERTS = auto()  # The router's outputs.
    EXPERT_MLP = auto()

    def size(self, config: "ModelConfig") -> int:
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
class Features:
    """An axis of a model that we did not write, of which we know only this."""

    count: int
    split: bool = False  # Whether devices share it out evenly, or each has all of it.

    def size(self, config: "ModelConfig") -> int:
        return self.count


@dataclass(frozen=True)
class Heads:
    """Heads in `groups` that belong together, as those of attention do that share their keys.

    Devices share out the groups. If there are more devices, those of a group share out its heads,
    unless there is only the one that is `shared` by the group.
    """

    count: int
    each: int  # Features.
    groups: int
    shared: bool = False

    def size(self, config: "ModelConfig") -> int:
        return self.count * self.each


AnyAxis = Axis | Features | Heads


class Cut(NamedTuple):
    """One of our tensors, as a part of one that is stored."""

    name: str
    shape: tuple[int, ...]
    start: int = 0  # It has the elements from this one on.
    # Unless it is stored transposed: then the length of a stored row, and the first column.
    turned: tuple[int, int] | None = None


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint: a vector, or a matrix of [output, input] features."""

    name: str  # With {} where an expert's number goes.
    axes: tuple[AnyAxis, ...]
    # In a tensor of scales: the features of each axis that share an element; None is all.
    block: tuple[int | None, ...] = ()
    integers: bool = False  # Devices hold them as float32, which is exact up to 2**24.

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def shape(self, config: "ModelConfig") -> tuple[int, ...]:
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

    def experts(self, config: "ModelConfig") -> tuple[int | None, ...]:
        return tuple(range(Axis.EXPERTS.size(config))) if self.per_expert else (None,)

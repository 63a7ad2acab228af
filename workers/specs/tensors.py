"""The terms in which a checkpoint's tensors are described: names, axes and stored dtypes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

STORED_FP8 = ("F8_E4M3",)
STORED_WIDE = ("BF16", "F16", "F32")
STORED_INTEGERS = ("I32", "I64")  # Devices hold them as float32, which is exact up to 2**24.


@dataclass(frozen=True)
class Features:
    """An axis of a tensor. The subclasses are axes that something treats apart."""

    size: int
    split: bool = False  # Whether devices share it out evenly, or each has all of it.

    @property
    def paged_head(self) -> int:
        """If the axis is made of heads that go to the paged attention kernel: their size."""
        return 0


@dataclass(frozen=True)
class Vocabulary(Features):
    """The rows of the embedding or the output head."""

    split: bool = True


@dataclass(frozen=True)
class RouterLogits(Features):
    """A router's outputs, one for each expert."""


@dataclass(frozen=True)
class ExpertFeatures(Features):
    """The inner features of each of a layer's experts."""

    experts: int = field(kw_only=True)


@dataclass(frozen=True)
class HeadFeatures(Features):
    """The features of one head of paged attention."""

    @property
    def paged_head(self) -> int:
        return self.size


@dataclass(frozen=True)
class Heads:
    """An axis of heads in `groups`, such as the query heads that share their keys.

    Devices share out the groups. If there are more devices, those of a group share out its heads,
    unless there is only the one that is `shared` by the group.
    """

    count: int
    each: int  # Features.
    groups: int
    shared: bool = False
    paged: bool = False  # Whether they are padded as the paged attention kernel needs.

    @property
    def size(self) -> int:
        return self.count * self.each

    @property
    def paged_head(self) -> int:
        return self.each if self.paged else 0


Axis = Features | Heads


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
    axes: tuple[Axis, ...]
    # In a tensor of scales: the features of each axis that share an element; None is all.
    block: tuple[int | None, ...] = ()
    dtypes: tuple[str, ...] = STORED_WIDE  # Those that it may be stored in.

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = tuple(axis.size for axis in self.axes)
        if not self.block:
            return sizes
        return tuple(-(-n // (each or n)) for n, each in zip(sizes, self.block, strict=True))

    @property
    def is_router(self) -> bool:
        return isinstance(self.axes[0], RouterLogits)

    @property
    def is_vocabulary(self) -> bool:
        return isinstance(self.axes[0], Vocabulary)

    def of_expert(self, expert: int | None) -> "Tensor":
        return self if expert is None else replace(self, name=self.name.format(expert))

"""How a model is cut over the devices of a stage, and what each device's arrays look like.

The planner sizes memory from this, the loader cuts tensors by it, and the model reads its
per-device sizes from it. Sizes that do not divide evenly are padded with zeros, which add nothing
to any sum.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from workers.specs.config import DType, ModelConfig
from workers.specs.weights import Axis, Parameter, stage_parameters

# What the kernels of a platform want of the arrays:
#   native: matrices in panels of 32-bit words, KV pages in the C++ kernel's own order
#   tpu:    heads padded for the Pallas kernel, layers stacked for lax.scan
#   plain:  arrays as they come
Style = Literal["native", "tpu", "plain"]

PANEL = 16  # Output features in a panel, and tokens in a KV page, of the native kernels.
_SHARDED = frozenset({Axis.VOCAB, Axis.MLP, Axis.QUERY, Axis.KV})
_ITEM_BYTES = {"bfloat16": 2, "uint16": 2, "float32": 4, "uint32": 4}


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


class Share(NamedTuple):
    """One device's part of an axis: these features of the checkpoint, padded to `size`."""

    start: int
    stop: int
    size: int


class LocalArray(NamedTuple):
    """One device's part of an array. The parts are laid end to end along `sharded_axis`."""

    shape: tuple[int, ...]
    dtype: str
    sharded_axis: int | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]

    def stacked(self, count: int) -> "LocalArray":
        axis = None if self.sharded_axis is None else self.sharded_axis + 1
        return LocalArray((count, *self.shape), self.dtype, axis)


class LayerGroup(NamedTuple):
    """The `period` layers from `first` on, followed by repeats of the same kinds of layer."""

    first: int
    period: int
    repeats: int


class Slot(NamedTuple):
    """Where a parameter goes: the array of that key, at `depth` if layers are stacked there."""

    parameter: Parameter
    key: str
    depth: int | None
    array: LocalArray


@dataclass(frozen=True)
class Layout:
    config: ModelConfig
    dtype: DType
    width: int  # Devices in a stage.
    style: Style

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def head_dim(self) -> int:
        """The padded head size."""
        return round_up(self.config.head_dim, 128 if self.style == "tpu" else 1)

    @property
    def kv_heads(self) -> int:
        """KV heads on each device, with padding."""
        heads = ceil_div(self.config.num_kv_heads, self.width)
        if self.style != "tpu":
            return heads
        # The Pallas kernel tiles 1, 2 or 4 heads, or a multiple of 8.
        return round_up(heads, 8) if heads > 4 else 1 << (heads - 1).bit_length()

    @property
    def query_heads(self) -> int:
        """Query heads on each device, with padding."""
        return self.kv_heads * ceil_div(self._group, self._kv_copies)

    @property
    def _group(self) -> int:
        return self.config.num_heads // self.config.num_kv_heads

    @property
    def _kv_copies(self) -> int:
        """With more devices than KV heads, this many hold each and split its query heads."""
        return max(1, self.width // self.config.num_kv_heads)

    def size(self, axis: Axis) -> int:
        """The length of `axis` on each device, with padding."""
        return self._sizes[axis]

    @cached_property
    def _sizes(self) -> dict[Axis, int]:
        return {
            Axis.HIDDEN: self.config.hidden_size,
            Axis.VOCAB: ceil_div(self.config.vocab_size, self.width),
            Axis.MLP: ceil_div(self.config.mlp_size, self.width),
            Axis.QUERY: self.query_heads * self.head_dim,
            Axis.KV: self.kv_heads * self.head_dim,
            Axis.HEAD: self.head_dim,
        }

    def share(self, axis: Axis, device: int) -> Share:
        whole, size = axis.size(self.config), self.size(axis)
        if axis in (Axis.QUERY, Axis.KV):
            start, stop = (head * self.config.head_dim for head in self._heads(axis, device))
        elif axis in _SHARDED:
            start, stop = device * size, (device + 1) * size
        else:
            start, stop = 0, whole
        return Share(min(start, whole), min(stop, whole), size)

    def _heads(self, axis: Axis, device: int) -> tuple[int, int]:
        count = ceil_div(self.config.num_kv_heads, self.width)
        owner, copy = divmod(device, self._kv_copies)
        if axis is Axis.KV:
            return owner * count, (owner + 1) * count
        first, end = owner * count * self._group, (owner + 1) * count * self._group
        each = ceil_div(end - first, self._kv_copies)
        return min(first + copy * each, end), min(first + (copy + 1) * each, end)

    def local_array(self, parameter: Parameter) -> LocalArray:
        axes = parameter.parts[0].axes
        sharded = next((n for n, axis in enumerate(axes) if axis in _SHARDED), None)
        outputs = sum(self.size(part.axes[0]) for part in parameter.parts)
        if parameter.keeps_precision:
            return LocalArray((outputs,), "float32", sharded)
        inputs = self.size(axes[1])
        if self.style == "native":
            shape = (ceil_div(outputs, PANEL), self._words(inputs), PANEL)
            return LocalArray(shape, "uint32", sharded)
        return LocalArray((outputs, inputs), self.dtype, sharded)

    def kv_pool(self, pages: int, page_size: int) -> LocalArray:
        """One flat pool for all of a stage's layers; `pages` counts those of every layer."""
        if self.style == "native":
            keys = self._words(self.head_dim)
            page_words = page_size * (keys + round_up(keys, PANEL))
            return LocalArray((pages, self.kv_heads, page_words), "uint32", 1)
        # XLA's CPU back end converts a whole bf16 array to update a part of it; not so integers.
        dtype = "uint16" if (self.style, self.dtype) == ("plain", "bfloat16") else self.dtype
        return LocalArray((pages, page_size, 2 * self.kv_heads, self.head_dim), dtype, 2)

    def _words(self, items: int) -> int:
        return ceil_div(items * self.item_bytes, 4)

    def layer_groups(self, layers: range) -> list[LayerGroup]:
        """On TPU, the longest runs of repeating layers; elsewhere each layer alone."""
        groups, first = [], layers.start
        while first < layers.stop:
            kinds = self.config.windows[first : layers.stop]
            period, repeats = _longest_run(kinds) if self.style == "tpu" else (1, 1)
            groups.append(LayerGroup(first, period, repeats))
            first += period * repeats
        return groups

    def slots(self, layers: range) -> list[Slot]:
        """A stage's parameters in load order, each with the array that receives it."""
        homes = {
            group.first + n: (group, *divmod(n, group.period))
            for group in self.layer_groups(layers)
            for n in range(group.period * group.repeats)
        }
        slots = []
        for parameter in stage_parameters(self.config, layers):
            slot = Slot(parameter, parameter.name, None, self.local_array(parameter))
            if parameter.layer is not None:
                group, repeat, offset = homes[parameter.layer]
                slot = slot._replace(key=f"{group.first + offset}.{parameter.name}")
                if group.repeats > 1:
                    slot = slot._replace(depth=repeat, array=slot.array.stacked(group.repeats))
            slots.append(slot)
        return slots

    def arrays(self, layers: range) -> dict[str, LocalArray]:
        return {slot.key: slot.array for slot in self.slots(layers)}

    def weight_bytes(self, layers: range) -> int:
        """What the stage's weights take on each of its devices."""
        return sum(array.nbytes for array in self.arrays(layers).values())


def _longest_run(kinds: tuple[int | None, ...]) -> tuple[int, int]:
    """The period and repeats of the pattern that covers the most of `kinds` from its start."""
    best = (1, 1)
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best

"""How a model is cut over the devices of a stage, and what each device's arrays look like.

The planner sizes memory from this, the loader cuts tensors by it, and the model reads its
per-device sizes from it. Sizes that do not divide evenly are padded with zeros, which add nothing
to any sum.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from workers.specs.config import DType, ModelConfig
from workers.specs.quantization import FP8
from workers.specs.tensors import AnyAxis, Axis, Features, Heads, Parameter
from workers.specs.weights import layer_parameters, stage_parameters

# What the kernels of a platform want of the arrays:
#   native: matrices in panels (see `PANEL_ITEMS`), KV pages in the C++ kernel's own order
#   tpu:    heads padded for the Pallas kernel, layers stacked for lax.scan
#   plain:  arrays as they come
Style = Literal["native", "tpu", "plain"]
KvDType = Literal["auto", "fp8"]

PANEL = 16  # Output features in a panel, and tokens in a KV page, of the native kernels.
LANES = 128  # A TPU pads the last axis of an array to a multiple of this.
# A panel holds this for each of its outputs in turn, then the same for the next inputs.
PANEL_ITEMS = {"float32": "uint32", "bfloat16": "uint32", "int8": "uint16", FP8: "uint8"}
SCALES = "_scales"  # Follows the key of a quantized matrix, to give that of its scales.
_ITEM_BYTES = {"bfloat16": 2, "uint16": 2, "float32": 4, "uint32": 4, "int32": 4}
_ITEM_BYTES |= {"int8": 1, "uint8": 1, FP8: 1}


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

    @property
    def layers(self) -> range:
        return range(self.first, self.first + self.period * self.repeats)


class Slot(NamedTuple):
    """Where a parameter goes: the array of that key, at `depth` if layers are stacked there."""

    parameter: Parameter
    key: str
    depth: int | None
    array: LocalArray
    scales: LocalArray | None

    @property
    def arrays(self) -> dict[str, LocalArray]:
        return {self.key: self.array} | ({self.key + SCALES: self.scales} if self.scales else {})


@dataclass(frozen=True)
class Layout:
    config: ModelConfig
    dtype: DType
    tp_size: int  # Devices in a stage.
    style: Style
    kv_dtype: KvDType = "auto"  # As asked for; see `kv_is_fp8`.
    expert_parallel: bool = False  # Whether devices hold whole experts, or a part of each.
    tables_on_disk: bool = False

    @property
    def layers(self) -> range:
        return range(self.config.num_layers)

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def head_dim(self) -> int:
        """The padded head size."""
        return round_up(self.config.head_dim, LANES if self.style == "tpu" else 1)

    @property
    def kv_heads(self) -> int:
        """KV heads on each device, with padding."""
        heads = ceil_div(self.config.num_kv_heads, self.tp_size)
        if self.style != "tpu":
            return heads
        # The Pallas kernel tiles a power of two, or a multiple of 8 (in fp8, of 16).
        return _whole_sublanes(heads, 16 if self.kv_is_fp8 else 8)

    @property
    def kv_is_fp8(self) -> bool:
        """The Pallas kernel needs two fp8 heads on a device. Padding one would save nothing."""
        lone_head = self.style == "tpu" and self.config.num_kv_heads <= self.tp_size
        return self.kv_dtype == "fp8" and not (lone_head and self.config.hybrid is None)

    @property
    def heads_per_page(self) -> int:
        """Unless heads are wider than 128, all of a device's KV heads.

        The Pallas kernel can load those only if a token's keys and values in a page pack into one
        row of 32-bit words. So each page id stands for several pages, and the kernel runs on each.
        """
        if self.style == "tpu" and self.head_dim > LANES:
            return 2 if self.kv_is_fp8 else 1
        return self.kv_heads

    @property
    def kv_item(self) -> str:
        return FP8 if self.kv_is_fp8 else self.dtype

    @property
    def kv_label(self) -> str:
        return "fp8" if self.kv_is_fp8 else self.dtype

    @property
    def experts(self) -> int:
        """Experts on each device, with padding."""
        return ceil_div(Axis.EXPERTS.size(self.config), self.tp_size if self.expert_parallel else 1)

    def experts_on(self, device: int) -> range:
        first = device * self.experts if self.expert_parallel else 0
        return range(Axis.EXPERTS.size(self.config))[first : first + self.experts]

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
        return max(1, self.tp_size // self.config.num_kv_heads)

    def size(self, axis: AnyAxis) -> int:
        """The length of `axis` on each device, with padding."""
        if isinstance(axis, Heads):
            return self.heads(axis) * axis.each
        return self._sizes[axis] if isinstance(axis, Axis) else self._evenly(axis)

    def heads(self, axis: Heads) -> int:
        """On each device, with padding."""
        copies, members = max(1, self.tp_size // axis.groups), axis.count // axis.groups
        return ceil_div(axis.groups, self.tp_size) * ceil_div(members, copies)

    @cached_property
    def _sizes(self) -> dict[Axis, int]:
        return {
            Axis.HIDDEN: self.config.hidden_size,
            Axis.VOCAB: ceil_div(self.config.vocab_size, self.tp_size),
            Axis.MLP: self._evenly(Axis.MLP),
            Axis.QUERY: self.query_heads * self.head_dim,
            Axis.KV: self.kv_heads * self.head_dim,
            Axis.HEAD: self.head_dim,
            Axis.EXPERTS: Axis.EXPERTS.size(self.config),
            Axis.EXPERT_MLP: self._evenly(Axis.EXPERT_MLP),
        }

    def _evenly(self, axis: AnyAxis) -> int:
        whole = axis.size(self.config)
        if self.tp_size == 1 or not self.is_sharded(axis):
            return whole
        # A cut through a tile of scales makes every tile smaller, so cuts keep to round numbers.
        tiles = self.config.quantization.tiles
        return round_up(ceil_div(whole, self.tp_size), math.gcd(32, *tiles) if tiles else 1)

    def is_sharded(self, axis: AnyAxis) -> bool:
        if isinstance(axis, Features):
            return axis.split
        if isinstance(axis, Heads):
            return True
        if axis is Axis.EXPERT_MLP:
            return not self.expert_parallel
        return axis in (Axis.VOCAB, Axis.MLP, Axis.QUERY, Axis.KV)

    def share(self, axis: AnyAxis, device: int) -> Share:
        whole, size = axis.size(self.config), self.size(axis)
        if axis in (Axis.QUERY, Axis.KV):
            kv, is_kv = self.config.num_kv_heads, axis is Axis.KV
            axis = Heads(kv if is_kv else self.config.num_heads, self.config.head_dim, kv, is_kv)
        if isinstance(axis, Heads):
            start, stop = (head * axis.each for head in self._heads_on(axis, device))
        elif self.is_sharded(axis):
            start, stop = device * size, (device + 1) * size
        else:
            start, stop = 0, whole
        return Share(min(start, whole), min(stop, whole), size)

    def _heads_on(self, axis: Heads, device: int) -> tuple[int, int]:
        copies = max(1, self.tp_size // axis.groups)
        held = ceil_div(axis.groups, self.tp_size) * (axis.count // axis.groups)
        owner, copy = divmod(device, copies)
        first, end = owner * held, (owner + 1) * held
        if axis.shared:
            return first, end
        each = ceil_div(held, copies)
        return min(first + copy * each, end), min(first + (copy + 1) * each, end)

    def local_arrays(self, parameter: Parameter) -> tuple[LocalArray, LocalArray | None]:
        """The parameter's array and, if it is quantized, its float32 [tiles, outputs] scales."""
        axes = parameter.parts[0].axes
        sharded = next((n for n, axis in enumerate(axes) if self.is_sharded(axis)), None)
        outputs = sum(self.size(part.axes[0]) for part in parameter.parts)
        if not parameter.is_matrix:
            return LocalArray((outputs,), "float32", sharded), None

        inputs, scheme = self.size(axes[1]), parameter.scheme
        array = LocalArray((outputs, inputs), scheme.qtype if scheme else self.dtype, sharded)
        if self.style == "native":
            dtype = PANEL_ITEMS[array.dtype]
            items = ceil_div(inputs * _ITEM_BYTES[array.dtype], _ITEM_BYTES[dtype])
            outputs = round_up(outputs, PANEL)
            array = LocalArray((outputs // PANEL, items, PANEL), dtype, sharded)
        tiles = self.tiles(parameter)
        if self.style == "tpu":
            # XLA would avoid this padding by storing the axes in another order, and would then
            # copy the scales of all layers, on every step, into the order that a kernel takes.
            tiles, outputs = _whole_sublanes(tiles, 8), round_up(outputs, LANES)
        scales = LocalArray((tiles, outputs), "float32", None if sharded is None else 1 - sharded)
        if parameter.per_expert:
            array, scales = array.stacked(self.experts), scales.stacked(self.experts)
            if self.expert_parallel:
                array, scales = (each._replace(sharded_axis=0) for each in (array, scales))
        return array, scales if scheme else None

    def parameter_bytes(self, parameter: Parameter) -> int:
        return sum(array.nbytes for array in self.local_arrays(parameter) if array)

    def tiles(self, parameter: Parameter) -> int:
        """The rows of a matrix's scales, without padding."""
        return self.size(parameter.parts[0].axes[1]) // self.tile(parameter)

    def tile(self, parameter: Parameter) -> int:
        """How many of a device's inputs share a scale: never those of two of the scheme's tiles."""
        axis, head = parameter.parts[0].axes[1], self.config.head_dim
        tile = math.gcd(self.size(axis), (parameter.scheme and parameter.scheme.tile) or 0)
        if parameter.scheme and parameter.scheme.tile and isinstance(axis, Heads):
            return math.gcd(tile, axis.each) if self.tp_size > 1 else tile
        if parameter.scheme and parameter.scheme.tile and axis is Axis.QUERY:
            if self.head_dim != head:
                return math.gcd(tile, head // 2, self.head_dim // 2)
            if self.tp_size > 1:
                return math.gcd(tile, head)
        return tile

    def kv_pool(self, pages: int, page_size: int) -> LocalArray:
        """One flat pool for all of a stage's layers; `pages` counts those of every layer."""
        dtype = self.kv_item
        if self.style == "native":
            keys = ceil_div(self.head_dim * _ITEM_BYTES[dtype], 4)
            # A token's values are padded to whole lines: PANEL words, or in fp8 PANEL bytes.
            line = PANEL // 4 if self.kv_is_fp8 else PANEL
            page_words = page_size * (keys + round_up(keys, line))
            return LocalArray((pages, self.kv_heads, page_words), "uint32", 1)
        if self.style == "plain":
            # XLA's CPU back end widens a whole narrow array to update a part; not so integers.
            dtype = {"bfloat16": "uint16", FP8: "uint8"}.get(dtype, dtype)
        heads = self.heads_per_page
        shape = (pages * self.kv_heads // heads, page_size, 2 * heads, self.head_dim)
        return LocalArray(shape, dtype, 2)

    @cached_property
    def layer_kinds(self) -> tuple[int, ...]:
        """Layers with the same number run the same program."""
        numbers: dict[Hashable, int] = {}
        return tuple(
            numbers.setdefault((window, *((p.name, p.scheme) for p in parameters)), len(numbers))
            for window, parameters in zip(
                self.config.windows, layer_parameters(self.config), strict=True
            )
        )

    def layer_groups(self, layers: range) -> list[LayerGroup]:
        """On TPU, the longest runs of repeating layers; elsewhere each layer alone."""
        groups, first = [], layers.start
        while first < layers.stop:
            period, repeats = 1, 1
            if self.style == "tpu":
                period, repeats = _longest_run(self.layer_kinds[first : layers.stop])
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
            slot = Slot(parameter, parameter.name, None, *self.local_arrays(parameter))
            if parameter.layer is not None:
                group, repeat, offset = homes[parameter.layer]
                slot = slot._replace(key=f"{group.first + offset}.{parameter.name}")
                if group.repeats > 1:
                    stacks = (a and a.stacked(group.repeats) for a in (slot.array, slot.scales))
                    slot = Slot(parameter, slot.key, repeat, *stacks)  # type: ignore[arg-type]
            slots.append(slot)
        return slots

    def arrays(self, layers: range) -> dict[str, LocalArray]:
        return {key: array for slot in self.slots(layers) for key, array in slot.arrays.items()}

    def weight_bytes(self, layers: range) -> int:
        """What the stage's weights take on each of its devices."""
        return sum(array.nbytes for array in self.arrays(layers).values())


def _whole_sublanes(count: int, unit: int) -> int:
    """The next power of two up to `unit`, and beyond that the next multiple of it."""
    return round_up(count, unit) if count > unit else 1 << (count - 1).bit_length()


def _longest_run(kinds: tuple[int, ...]) -> tuple[int, int]:
    """The period and repeats of the pattern that covers the most of `kinds` from its start."""
    best = (1, 1)
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best

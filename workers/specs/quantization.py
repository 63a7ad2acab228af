"""Quantization methods, and the rules that choose one for each matrix."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from workers.errors import LayoutError
from workers.specs.backends import FP8, LocalArray, QType
from workers.specs.tensors import STORED_FP8, Axis, Heads, Sharding, Tensor


@dataclass(frozen=True)
class Scheme:
    """A symmetric 8-bit format, with a scale for each output and each `tile` of the inputs."""

    qtype: QType
    activations: bool = False  # Whether inputs are quantized too, each token's on its own.
    tile: int | None = None  # None is all of the inputs.
    calibration: str = "absmax"


@dataclass(frozen=True)
class Rule:
    """One of the rules that --quantization gives."""

    module_path: str  # A regular expression for the whole path.
    scheme: Scheme | None


@dataclass(frozen=True)
class StoredFp8:
    """The matrices that the checkpoint holds in fp8 already."""

    scale_name: str
    block: tuple[int | None, int | None]  # The outputs and inputs that share a scale; None is all.
    modules: frozenset[str] = frozenset()


@dataclass(frozen=True)
class QuantMethod:
    """How a matrix is stored, sharded and held. This is no quantization; a format is a subclass.

    What needs JAX, its loading and its matmul, is the class that `kernels.matrix` pairs with it.
    """

    scheme: Scheme | None = None  # What the kernels multiply by.
    # A row's scale then follows from all of the row, so that it is the same in every layout.
    quantizes_on_load: ClassVar[bool] = False

    def tensors(self, part: Tensor) -> tuple[Tensor, ...]:
        """What the checkpoint holds for one part of the matrix: its values, then any others."""
        return (part,)

    def arrays(
        self, sharding: Sharding, outputs: int, inputs: Axis, sharded_axis: int | None
    ) -> tuple[LocalArray, LocalArray | None]:
        """One device's array of values and, if it has any, of float32 [tiles, outputs] scales."""
        dtype = self.scheme.qtype if self.scheme else sharding.dtype
        backend = sharding.backend
        values = backend.matrix(LocalArray((outputs, sharding.size(inputs)), dtype, sharded_axis))
        if self.scheme is None:
            return values, None
        shape = backend.scales_shape(self.tiles(sharding, inputs), outputs)
        axis = None if sharded_axis is None else 1 - sharded_axis
        return values, LocalArray(shape, "float32", axis)

    def tiles(self, sharding: Sharding, inputs: Axis) -> int:
        """The rows of a device's scales, without padding."""
        return sharding.size(inputs) // self.tile(sharding, inputs)

    def tile(self, sharding: Sharding, inputs: Axis) -> int:
        """How many of a device's inputs share a scale: never those of two of the scheme's tiles."""
        if self.scheme is None or self.scheme.tile is None:
            return sharding.size(inputs)
        tile = math.gcd(sharding.size(inputs), self.scheme.tile)
        if sharding.head_dim(inputs) != inputs.paged_head:  # Each half of a head is padded.
            return math.gcd(tile, inputs.paged_head // 2, sharding.head_dim(inputs) // 2)
        if isinstance(inputs, Heads) and sharding.tp_size > 1:
            return math.gcd(tile, inputs.each)
        return tile

    def whole_tiles(self, sharding: Sharding, inputs: Axis, held: range) -> NDArray[Any]:
        """For each tile of a device that has these inputs, the whole matrix's that it lies in."""
        padded = sharding.pad_heads(inputs, np.array(held, int)[:, None], 0)[:, 0]
        # Padding multiplies by zero, so any scale will do for it.
        padded = np.pad(padded, (0, sharding.size(inputs) - len(padded)))
        tile = (self.scheme and self.scheme.tile) or inputs.size
        return np.asarray(padded[:: self.tile(sharding, inputs)] // tile)


class QuantizeOnLoad(QuantMethod):
    """The checkpoint holds the matrix wide, and the loader narrows it."""

    quantizes_on_load = True


@dataclass(frozen=True, kw_only=True)
class Fp8Checkpoint(QuantMethod):
    """The checkpoint holds the matrix in fp8, beside a tensor of scales."""

    scale_name: str
    block: tuple[int | None, int | None]

    def tensors(self, part: Tensor) -> tuple[Tensor, ...]:
        scales = Tensor(f"{part.module}.{self.scale_name}", part.axes, self.block)
        return replace(part, dtypes=STORED_FP8), scales


def module_path(module: str) -> str:
    """The path by which rules name a module. All of a layer's experts have one path."""
    return re.sub(r"\.{}|\[\d+\]", "", module).replace(".", "/")


@dataclass(frozen=True)
class Quantization:
    """What the user asked for, and what the checkpoint has."""

    preset: str = ""  # The name of the rules, if they have one.
    rules: tuple[Rule, ...] = ()
    stored: StoredFp8 | None = None

    @property
    def label(self) -> str:
        return self.preset or ("rules" if self.rules else "fp8" if self.stored else "")

    @property
    def cut_unit(self) -> int:
        """What shards are multiples of, since a cut through a tile makes every tile smaller."""
        found = {rule.scheme.tile for rule in self.rules if rule.scheme}
        tiles = [tile for tile in (*found, self.stored and self.stored.block[1]) if tile]
        return math.gcd(32, *tiles) if tiles else 1

    @property
    def quantizes_inputs(self) -> bool:
        return any(rule.scheme and rule.scheme.activations for rule in self.rules)

    def method(self, modules: Sequence[str], delicate: bool = False) -> QuantMethod:
        """The method for modules that are fused into one matrix.

        No rule applies to a `delicate` matrix: a small one whose errors would change a choice.
        """
        methods = {self._method(module, () if delicate else self.rules) for module in modules}
        if len(methods) > 1:
            raise LayoutError(
                f"{' and '.join(map(module_path, modules))} are multiplied as one matrix, so they "
                "must be quantized alike"
            )
        return methods.pop()

    def _method(self, module: str, rules: Sequence[Rule]) -> QuantMethod:
        path, stored = module_path(module), self.stored
        wanted = next((r.scheme for r in rules if re.fullmatch(r.module_path, path)), None)
        if stored is None or module not in stored.modules:
            # What a checkpoint's makers left unquantized, only a rule of the user's own overrides.
            is_left_alone = wanted is None or (stored and self.preset)
            return QuantMethod() if is_left_alone else QuantizeOnLoad(wanted)
        if wanted and wanted.qtype != FP8:
            raise LayoutError(
                f"--quantization asks for {wanted.qtype} in {path}, which the checkpoint holds in "
                "fp8 already. Leave the flag out, or use the model's bf16 weights."
            )
        scheme = Scheme(FP8, bool(wanted and wanted.activations), stored.block[1])
        return Fp8Checkpoint(scheme, scale_name=stored.scale_name, block=stored.block)

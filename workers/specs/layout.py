"""A model on the devices of a stage: the arrays that hold its weights and its caches."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from workers.specs.backends import KernelBackend, LocalArray, ceil_div, total_bytes
from workers.specs.config import ModelConfig
from workers.specs.mixers import AttentionSpec
from workers.specs.parameters import Parameter
from workers.specs.sharding import DType, Sharding
from workers.specs.weights import layer_parameters, stage_parameters

KvDType = Literal["auto", "fp8"]

SCALES = "_scales"  # Follows the key of a quantized matrix, to give that of its scales.


class LayerGroup(NamedTuple):
    """The `period` layers from `first` on, followed by repeats of the same kinds of layer."""

    first: int
    period: int
    repeats: int

    @property
    def layers(self) -> range:
        return range(self.first, self.first + self.period * self.repeats)


class Placement(NamedTuple):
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
    """A model, and how a plan has chosen to hold it."""

    config: ModelConfig
    dtype: DType
    tp_size: int  # Devices in a stage.
    backend: KernelBackend
    kv_dtype: KvDType = "auto"  # As asked for; see `kv_label`.
    expert_parallel: bool = False
    tables_on_disk: bool = False

    @property
    def layers(self) -> range:
        return range(self.config.num_layers)

    @cached_property
    def sharding(self) -> Sharding:
        fp8 = self.kv_dtype == "fp8" and all(
            self.backend.takes_fp8_pages(ceil_div(attention.num_kv_heads, self.tp_size))
            for attention in self.config.blocks(AttentionSpec).values()
        )
        unit = self.config.quantization.cut_unit
        return Sharding(self.dtype, self.tp_size, self.backend, fp8, self.expert_parallel, unit)

    @property
    def kv_label(self) -> str:
        """The dtype that the KV cache really has."""
        return "fp8" if self.sharding.kv_is_fp8 else self.dtype

    @cached_property
    def layer_kinds(self) -> tuple[int, ...]:
        """A number for each layer. Those with the same number run the same program."""
        numbers: dict[Hashable, int] = {}
        kinds = []
        for spec, parameters in zip(self.config.layers, layer_parameters(self.config), strict=True):
            blocks = tuple(block.program() for block in spec.blocks)
            # The names of vLLM's parameters differ by layer, so its layers are never stacked.
            weights = tuple((parameter.name, parameter.method.scheme) for parameter in parameters)
            kinds.append(
                numbers.setdefault((blocks, spec.norms, spec.residual, weights), len(numbers))
            )
        return tuple(kinds)

    def layer_groups(self, layers: range) -> list[LayerGroup]:
        """The longest runs of repeating layers if the back end scans, or else each layer alone."""
        groups, first = [], layers.start
        while first < layers.stop:
            period, repeats = 1, 1
            if self.backend.scans_layers:
                period, repeats = _longest_run(self.layer_kinds[first : layers.stop])
            groups.append(LayerGroup(first, period, repeats))
            first += period * repeats
        return groups

    def placements(self, layers: range) -> list[Placement]:
        """A stage's parameters in load order, each with the array that receives it."""
        homes = {
            group.first + n: (group, *divmod(n, group.period))
            for group in self.layer_groups(layers)
            for n in range(group.period * group.repeats)
        }
        placements = []
        for parameter in stage_parameters(self.config, layers):
            placed = Placement(parameter, parameter.name, None, *parameter.arrays(self.sharding))
            if parameter.layer is not None:
                group, repeat, offset = homes[parameter.layer]
                placed = placed._replace(key=f"{group.first + offset}.{parameter.name}")
                if group.repeats > 1:
                    stacks = (a and a.stacked(group.repeats) for a in (placed.array, placed.scales))
                    placed = Placement(parameter, placed.key, repeat, *stacks)  # type: ignore[arg-type]
            placements.append(placed)
        return placements

    def arrays(self, layers: range) -> dict[str, LocalArray]:
        return {
            key: array for placed in self.placements(layers) for key, array in placed.arrays.items()
        }

    def weight_bytes(self, layers: range) -> int:
        """What the stage's weights take on each of its devices."""
        return total_bytes(self.arrays(layers))

    def caches(
        self, layers: range, pages: int, page_size: int, slots: int
    ) -> dict[str, LocalArray]:
        """The stage's caches by name, with room for that many pages and slots of state."""
        specs = self.config.layers[layers.start : layers.stop]
        users = Counter(cache for spec in specs for cache in spec.caches(self.sharding, page_size))
        arrays: dict[str, LocalArray] = {}
        for cache, count in users.items():
            assert cache.name not in arrays, "caches of one name must have one shape"
            count *= pages if cache.kind == "pages" else slots
            rows, *rest = cache.unit.shape
            arrays[cache.name] = cache.unit._replace(shape=(count * rows, *rest))
        return arrays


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

"""Where a LoRA adapter may change a model, and the arrays that hold a stage's adapters."""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from workers.specs.backends import PANEL, LocalArray, round_up
from workers.specs.config import ModelConfig
from workers.specs.layout import Layout
from workers.specs.parameters import Parameter
from workers.specs.tensors import Tensor
from workers.specs.weights import end_parameters, layer_parameters

# Each follows a site's key. The product is `up @ down @ x`, which PEFT calls B and A.
DOWN, UP, RANKS = ".down", ".up", ".ranks"
LOOKED_UP = "[]"


class Site(NamedTuple):
    """A use of a matrix. Sites of one shape share arrays, so that a step has few arguments."""

    parameter: Parameter
    lookup: bool  # Whether rows are taken from it. A tied table has a site for each use.
    key: str
    depth: int

    def name(self, part: Tensor) -> str:
        """What an adapter calls its factors for one of the parameter's parts."""
        return part.name + LOOKED_UP * self.lookup


@lru_cache(maxsize=64)
def adapter_sites(config: ModelConfig, layers: range) -> tuple[Site, ...]:
    """Every matrix but experts and their routers."""
    first, last = end_parameters(config)
    uses = [(p, p.parts[0].is_vocabulary) for p in first if layers.start == 0]
    uses += [(p, False) for layer in layers for p in layer_parameters(config)[layer]]
    uses += [(p, False) for p in last if layers.stop == config.num_layers]
    keys: dict[Hashable, str] = {}
    depths: Counter[str] = Counter()
    sites = []
    for parameter, lookup in dict.fromkeys(uses):
        axes = tuple(part.axes for part in parameter.parts)
        if parameter.is_matrix and not parameter.num_experts and not parameter.parts[0].is_router:
            key = keys.setdefault((axes, lookup), f"adapters{len(keys)}")
            sites.append(Site(parameter, lookup, key, depths[key]))
            depths[key] += 1
    return tuple(sites)


def padded_rank(rank: int) -> int:
    return round_up(rank, PANEL)


def output_places(layout: Layout, site: Site) -> list[int]:
    """Where each part's outputs begin in `up`, and where the last one's end."""
    places = [0]
    for part in site.parameter.parts:
        size = layout.sharding.size(part.axes[site.lookup])
        places.append(places[-1] + round_up(size, layout.backend.panel))
    return places


def one_adapter(layout: Layout, layers: range, rank: int) -> dict[str, LocalArray]:
    """What one adapter takes on a device. The first axis is the depth."""
    rank, arrays = padded_rank(rank), dict[str, LocalArray]()
    # The last site of a key has its greatest depth.
    for key, site in {site.key: site for site in adapter_sites(layout.config, layers)}.items():
        parts = site.parameter.parts
        outputs, inputs = parts[0].axes[:: -1 if site.lookup else 1]
        by_inputs = 1 if layout.sharding.is_sharded(inputs) else None
        by_outputs = 0 if layout.sharding.is_sharded(outputs) else None
        down = LocalArray(
            (len(parts) * rank, layout.sharding.size(inputs)), layout.dtype, by_inputs
        )
        up = LocalArray((output_places(layout, site)[-1], rank), layout.dtype, by_outputs)
        if layout.backend.panel > 1:
            down, up = layout.backend.matrix(down), layout.backend.matrix(up)
        else:
            up = _transposed(up)  # A TPU would pad a short last axis.
        if site.lookup:
            dtype = "float32" if layout.backend.widens_arrays else layout.dtype
            down = _transposed(LocalArray((rank, layout.sharding.size(inputs)), dtype, by_inputs))
        own = {DOWN: down, UP: up, RANKS: LocalArray((len(parts),), "int32", None)}
        arrays |= {key + suffix: array.stacked(site.depth + 1) for suffix, array in own.items()}
    return arrays


def adapter_arrays(layout: Layout, layers: range, slots: int, rank: int) -> dict[str, LocalArray]:
    """All of a stage's slots, as the second axis. As the first, a TPU would copy them each step."""
    one = one_adapter(layout, layers, rank) if slots else {}
    return {
        key: array.stacked(1)._replace(shape=(array.shape[0], slots, *array.shape[1:]))
        for key, array in one.items()
    }


def _transposed(matrix: LocalArray) -> LocalArray:
    axis = None if matrix.sharded_axis is None else 1 - matrix.sharded_axis
    return LocalArray(matrix.shape[::-1], matrix.dtype, axis)

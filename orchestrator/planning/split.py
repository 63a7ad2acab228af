"""Divides the layers among the stages."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

from workers.specs.backends import total_bytes
from workers.specs.layout import Layout
from workers.specs.tables import table_arrays
from workers.specs.weights import stage_parameters

_Cost = Callable[[int, range], float]  # Of giving a stage these layers.


def split_layers(layout: Layout, capacities: Sequence[int], draft_bytes: int = 0) -> list[range]:
    """The split whose fullest stage holds the least weight for its memory.

    The embedding counts on the first stage, and the output head and any draft on the last. Of the
    splits that are equally good by that measure, it is the most even one.
    """
    layers, stages = layout.config.num_layers, len(capacities)
    layer_bytes = [0] * layers
    for parameter in stage_parameters(layout.config, range(layers)):
        if parameter.layer is not None:
            layer_bytes[parameter.layer] += parameter.nbytes(layout.sharding)
    for layer in range(layers):
        layer_bytes[layer] += total_bytes(table_arrays(layout, range(layer, layer + 1)))
    before = [0, *accumulate(layer_bytes)]
    ends = [0] * stages
    ends[0] += layout.weight_bytes(range(0))
    ends[-1] += layout.weight_bytes(range(layers, layers)) + draft_bytes

    def fullness(stage: int, own: range) -> float:
        return (before[own.stop] - before[own.start] + ends[stage]) / capacities[stage]

    bound, _ = _cheapest(layers, stages, fullness, max)

    def unevenness(stage: int, own: range) -> float:
        full = fullness(stage, own)
        return full * full * capacities[stage] if full <= bound else math.inf

    return _cheapest(layers, stages, unevenness, operator.add)[1]


def _cheapest(
    layers: int, stages: int, cost: _Cost, combine: Callable[[float, float], float]
) -> tuple[float, list[range]]:
    # By the number of layers handed out so far: the least cost, and the split that has it.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        following = {}
        for stop in range(stage + 1, layers - (stages - stage - 1) + 1):
            total, start = min(
                (combine(so_far, cost(stage, range(start, stop))), start)
                for start, (so_far, _) in best.items()
                if start < stop
            )
            following[stop] = (total, [*best[start][1], range(start, stop)])
        best = following
    return best[layers]

"""The programs of a draft, which is a whole model on the target's last stage."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh
from jax.stages import Lowered

from workers.kernels.choice import choose_kernels
from workers.kernels.plain import Kernels
from workers.loading.placement import describe
from workers.messages import KernelChoice, StagePlan
from workers.models.blocks import Weights
from workers.models.eagle import EagleNetwork
from workers.runtime.programs import StagePrograms


class DraftPrograms(StagePrograms):
    def every(self) -> list[tuple[Callable[[int], Lowered], int]]:
        """A guess is made without penalties or masks."""
        return [each for each in super().every() if each[0] not in (self.penalize, self.mask)]


class EaglePrograms(DraftPrograms):
    def __init__(self, plan: StagePlan, mesh: Mesh, kernels: Kernels, target: StagePlan) -> None:
        assert plan.layout.config.eagle is not None
        self._eagle = eagle = plan.layout.config.eagle
        owner = plan if eagle.has_embedding else target
        slots = owner.layout.slots(owner.layers)
        table = held = next(
            slot
            for slot in slots
            if slot.parameter.parts[0].name == owner.layout.config.embedding_tensor
        )
        if owner is target:
            table = held._replace(key="targets_embedding")
        self._network = EagleNetwork(kernels, owner.layout, table)
        super().__init__(plan, mesh, kernels, self._network)
        if owner is target:
            self.borrowed = dict(zip(table.arrays, held.arrays, strict=True))
            self._weights |= {key: describe(array, mesh) for key, array in table.arrays.items()}

    def every(self) -> list[tuple[Callable[[int], Lowered], int]]:
        combines = ((self.combine, size) for size in self.token_sizes)
        return [*super().every(), *combines, (self.translate, self.most_rows)]

    def inputs(self, tokens: int) -> dict[str, Shape]:
        hidden, dtype = self.network.head_inputs, self.plan.layout.dtype
        return super().inputs(tokens) | {
            "combined": self._everywhere((self.token_sizes[-1], hidden), dtype),
            "previous": self._everywhere((self.most_rows, hidden), dtype),
            "sources": self._everywhere((tokens,), "int32"),
        }

    def combine(self, tokens: int) -> Lowered:
        """(weights, the target's taps, live rows) -> an input of `layers`, of one fixed size"""

        def run_combine(weights: Weights, taps: jax.Array, live: jax.Array) -> jax.Array:
            padding = [(0, self.token_sizes[-1] - tokens), (0, 0)]
            return jnp.pad(self._network.combine(weights, taps, live), padding)

        shape = (tokens, len(self._eagle.taps) * self._eagle.target_hidden_size)
        taps = self._everywhere(shape, self.plan.layout.dtype)
        return self._lower(run_combine, (self._weights, taps, self._everywhere((1,), "int32")))

    def translate(self, rows: int) -> Lowered:
        """(weights, sampled tokens) -> the target's ids for them"""
        tokens = self._everywhere((rows,), "int32")
        return self._lower(self._network.translate, (self._weights, tokens))


def draft_programs(target: StagePlan, mesh: Mesh, choice: KernelChoice) -> DraftPrograms | None:
    if (plan := target.draft) is None:
        return None
    kernels = choose_kernels(plan.layout, choice)
    if plan.layout.config.eagle is None:
        return DraftPrograms(plan, mesh, kernels)
    return EaglePrograms(plan, mesh, kernels, target)

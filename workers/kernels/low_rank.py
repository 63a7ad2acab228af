"""The adapters at one site as the kernels take them, and their products in plain JAX.

Every token is multiplied by all slots, and keeps its own slot's result. Ranks are so small that all
slots together make one thin matmul, where sorting tokens by slot would cost more than it saved.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from workers.kernels.matrix import precision_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """One device's part, as `adapter_arrays` shapes it: [depths, slots, ...]."""

    down: Array  # [..., parts * rank, inputs], or panels. A table has [..., ids, rank].
    up: Array  # [..., rank, outputs of all parts], or panels.
    ranks: Array  # [..., parts] 0 where an adapter leaves a part alone.
    depth: Array
    slots: Array  # [T] Each token's; -1 for the base model.
    sizes: tuple[int, ...] = field(metadata={"static": True})  # Each part's outputs.

    def shrink(self, x: Array, dtype: str) -> Array:
        """[T, inputs] -> [T, parts * rank]"""
        every = _product("ti,sri->tsr", x, self.down[self.depth], dtype)
        return jnp.where(self._chosen(), every, 0).sum(axis=1)

    def look_up(self, ids: Array) -> Array:
        """What `shrink` would give for rows that are one at `ids`, and zero elsewhere."""
        return self.down[self.depth, jnp.maximum(self.slots, 0), ids].astype(jnp.float32)

    def expand(self, thin: Array, y: Array, dtype: str) -> Array:
        """Adds the products of [T, parts * rank] to [T, outputs]."""
        spread = jnp.where(self._chosen(), thin[:, None], 0)
        added, start = [], 0
        for part, size in zip(jnp.split(spread, len(self.sizes), axis=2), self.sizes, strict=True):
            up = self.up[self.depth, :, :, start : start + size]
            added.append(_product("tsr,sro->to", part, up, dtype))
            start += size
        return y + jnp.concatenate(added, axis=1)

    def _chosen(self) -> Array:
        return (self.slots[:, None] == jnp.arange(self.down.shape[1]))[:, :, None]


def _product(axes: str, x: Array, factor: Array, dtype: str) -> Array:
    x, precision = x.astype(dtype), precision_of(dtype)
    return jnp.einsum(axes, x, factor, precision=precision, preferred_element_type=jnp.float32)

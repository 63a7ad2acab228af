"""Our blocks as functions of whole arrays, which is how vLLM's code sees them. No torch.

Each runs under a `shard_map` of its own. What lies between them is left for XLA to partition, so it
is right whatever a model does there, such as a norm across all heads.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as Spec

from workers.kernels.batch import Batch
from workers.kernels.low_rank import LowRank
from workers.kernels.plain import Kernels
from workers.loading.placement import TENSOR_AXIS, describe
from workers.models.adapters import ADAPTED, Adapters
from workers.models.blocks import Embedding, ExpertMlps, KvScales, Linear, Parameters, Weights
from workers.models.groups import as_parameters
from workers.specs.adapter_sites import DOWN, UP, adapter_arrays
from workers.specs.layout import Slot
from workers.specs.tensors import AnyAxis, Axis

_WHOLE, _BY_FEATURES = Spec(), Spec(None, TENSOR_AXIS)


class ShardedBlocks:
    """For one trace of a program, whose `weights` they use."""

    def __init__(
        self, kernels: Kernels, mesh: Mesh, layers: range, weights: Weights, adapters: jax.Array
    ) -> None:
        self._kernels, self._layout, self._mesh = kernels, kernels.layout, mesh
        self._weights = weights
        self._adapters = Adapters(self._layout, layers, weights, adapters)
        # Their sharding does not depend on their number or their rank.
        self._adapter_arrays = adapter_arrays(self._layout, layers, min(len(adapters), 1), 1)

    def linear(self, slot: Slot, x: jax.Array, rows: jax.Array) -> jax.Array:
        layout, parameter = self._layout, slot.parameter
        outputs, inputs = [part.axes[0] for part in parameter.parts], parameter.parts[0].axes[1]
        sizes = [layout.size(axis) for axis in outputs]
        by_rows, by_columns = layout.is_sharded(inputs), layout.is_sharded(outputs[0])

        def multiply(own: Parameters, x: jax.Array, rows: jax.Array, adapters: Any) -> Any:
            own = {**own, parameter.name + ADAPTED: adapters}
            y = Linear(self._kernels, own, parameter.name, sum(sizes), by_rows)(x, rows)
            # A device has some of each fused part, so the parts are put together separately.
            return jnp.split(y, np.cumsum(sizes)[:-1], axis=1) if layout.tp_size > 1 else [y]

        if by_rows:
            x = jnp.pad(x, [(0, 0), (0, layout.size(inputs) * layout.tp_size - x.shape[1])])
        adapters, adapter_specs = self._adapted(slot, len(x), lookup=False)
        specs = (_BY_FEATURES if by_rows else _WHOLE, _WHOLE, adapter_specs)
        parts = self._on_devices(multiply, [slot], specs, _BY_FEATURES if by_columns else _WHOLE)(
            x, rows, adapters
        )
        if layout.tp_size > 1:
            parts = [y[:, : self._count(axis)] for y, axis in zip(parts, outputs, strict=True)]
        return jnp.concatenate(parts, axis=1)

    def embed(self, slot: Slot, ids: jax.Array) -> jax.Array:
        def look_up(own: Parameters, ids: jax.Array, adapters: Any) -> jax.Array:
            features = self._count(slot.parameter.parts[0].axes[1])
            return Embedding(self._kernels, own[slot.parameter.name], features, adapters)(ids)

        adapters, specs = self._adapted(slot, len(ids), lookup=True)
        rows: jax.Array = self._on_devices(look_up, [slot], (_WHOLE, specs), _WHOLE)(ids, adapters)
        return rows

    def experts(
        self, slots: list[Slot], x: jax.Array, chosen: jax.Array, gates: jax.Array, rows: jax.Array
    ) -> jax.Array:
        """`slots` are gate and up, and down. The model has `chosen` [T, K] experts already."""
        count, each = Axis.EXPERTS.size(self._layout.config), chosen.shape[1]
        # Logits by which our router makes the same choices, in the same order.
        ranks = jax.nn.one_hot(chosen, count) * jnp.arange(each, 0, -1)[:, None]

        def mix(own: Parameters, x: jax.Array, logits: Any, gates: Any, rows: Any) -> jax.Array:
            named = dict(zip(("gate_up", "down"), own.values(), strict=True))
            mlps = ExpertMlps(self._kernels, named, x.shape[1])
            return mlps(x, mlps.route(logits, rows)._replace(gates=gates), rows, jnp.int32(0))

        y: jax.Array = self._on_devices(mix, slots, (_WHOLE,) * 4, _WHOLE)(
            x, ranks.sum(axis=1), gates, rows
        )
        return y

    def attention(
        self,
        scales: list[Slot],
        qkv: tuple[jax.Array, ...],
        pool: jax.Array,
        batch: Batch,
        first_page: int,
        window: int | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Each of `qkv` is [T, heads, head size], and so is the result."""
        layout = self._layout

        def attend(own: Parameters, qkv: Any, pool: jax.Array, batch: Batch) -> Any:
            fused = jnp.concatenate(qkv, axis=1)
            fused = jnp.pad(fused, [(0, 0), (0, 0), (0, layout.head_dim - fused.shape[2])])
            scaling = KvScales(layout, own) if own and layout.kv_is_fp8 else None
            fused = scaling.before(fused) if scaling else fused
            mixed, pool = self._kernels.attention(fused, pool, batch, jnp.int32(first_page), window)
            return (scaling.after(mixed) if scaling else mixed)[..., : qkv[0].shape[2]], pool

        orders = [self._heads(axis) for axis in (Axis.QUERY, Axis.KV, Axis.KV)]
        placed = [_in_order(each, order) for each, order in zip(qkv, orders, strict=True)]
        pool_spec = describe(layout.kv_pool(1, 1), self._mesh).sharding.spec
        specs = (_BY_FEATURES, pool_spec)
        mixed, pool = self._on_devices(attend, scales, (*specs, _WHOLE), specs)(placed, pool, batch)
        return _in_order(mixed, [orders[0].index(n) for n in range(qkv[0].shape[1])]), pool

    def _adapted(self, slot: Slot, rows: int, lookup: bool) -> tuple[LowRank | None, Any]:
        """The adapters at a matrix, and how they are sharded."""
        site = self._adapters.site(slot.parameter, lookup)
        own = self._adapters.at(slot.parameter, lookup)
        if site is None or own is None:
            return None, None
        # A model may give a layer several rows for each token, such as one for each head.
        if rows % len(own.slots):
            raise LookupError(f"{slot.parameter.name} is not used token by token, as LoRA needs")
        own = replace(own, slots=own.slots.repeat(rows // len(own.slots)))
        down, up = (
            describe(self._adapter_arrays[site.key + suffix], self._mesh).sharding.spec
            for suffix in (DOWN, UP)
        )
        return own, replace(jax.tree.map(lambda _: _WHOLE, own), down=down, up=up)

    def _heads(self, axis: Axis) -> list[int]:
        """The head in each place of each device. Padding, whose result is dropped, repeats one."""
        layout, size = self._layout, self._layout.config.head_dim
        places = layout.size(axis) // layout.head_dim
        shares = (layout.share(axis, device) for device in range(layout.tp_size))
        held = ([*range(share.start // size, share.stop // size)] for share in shares)
        return [head for own in held for head in own + [-1] * (places - len(own))]

    def _count(self, axis: AnyAxis) -> int:
        return axis.size(self._layout.config)

    def _on_devices(
        self, function: Callable[..., Any], slots: list[Slot], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """`function` takes a device's part of the slots' parameters, then the other arguments."""
        arrays = {key: array for slot in slots for key, array in slot.arrays.items()}

        def with_parameters(weights: Mapping[str, jax.Array], *arguments: Any) -> Any:
            return function(as_parameters(self._layout, weights, slots), *arguments)

        run: Callable[..., Any] = with_parameters
        if self._layout.tp_size > 1:
            specs = {key: describe(each, self._mesh).sharding.spec for key, each in arrays.items()}
            run = jax.shard_map(
                run,
                mesh=self._mesh,
                in_specs=(specs, *in_specs),
                out_specs=out_specs,
                check_vma=False,
            )
        return lambda *arguments: run({key: self._weights[key] for key in arrays}, *arguments)


def _in_order(heads: jax.Array, order: list[int]) -> jax.Array:
    return heads if order == [*range(heads.shape[1])] else heads[:, np.array(order)]

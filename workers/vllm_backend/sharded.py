"""Our blocks as functions of whole arrays, which is how vLLM's code sees them. No torch.

Each runs under a `shard_map` of its own. What lies between them is left for XLA to partition, so it
is right whatever a model does there, such as a norm across all heads.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as Spec

from workers.kernels.batch import Batch, Weights
from workers.kernels.low_rank import LowRank
from workers.kernels.plain import Kernels
from workers.loading.device_arrays import TENSOR_AXIS, describe
from workers.models.blocks import ADAPTED, Linear, Parameters, all_reduce, as_parameters, embed
from workers.models.decoder import StageWeights
from workers.models.feed_forward import route, run_experts
from workers.models.mixers.attention import KvScales
from workers.specs.layers import ExpertsSpec
from workers.specs.layout import Layout, Placement
from workers.specs.lora import DOWN, UP, adapter_arrays
from workers.specs.mixers import AttentionSpec
from workers.specs.tensors import Heads

_T = TypeVar("_T")
_WHOLE = Spec()
_BY_FEATURES = Spec(None, TENSOR_AXIS)


class ShardedBlocks:
    """The blocks of one trace of a program, over that trace's `weights`."""

    def __init__(
        self,
        kernels: Kernels,
        layout: Layout,
        mesh: Mesh,
        layers: range,
        weights: Weights,
        adapters: jax.Array,
    ) -> None:
        self._kernels = kernels
        self._layout = layout
        self._mesh = mesh
        self._weights = weights
        self._adapters = StageWeights(layout, layers, weights, adapters)
        # Their sharding does not depend on their number or their rank.
        self._adapter_arrays = adapter_arrays(self._layout, layers, min(len(adapters), 1), 1)

    def linear(self, placed: Placement, x: jax.Array, rows: jax.Array) -> jax.Array:
        parameter = placed.parameter
        sharding = self._layout.sharding
        tp_size = self._layout.tp_size
        outputs = [part.axes[0] for part in parameter.parts]
        inputs = parameter.parts[0].axes[1]
        sizes = [sharding.size(axis) for axis in outputs]
        by_rows = sharding.is_sharded(inputs)
        by_columns = sharding.is_sharded(outputs[0])

        def multiply(own: Parameters, x: jax.Array, rows: jax.Array, adapters: Any) -> Any:
            own = {**own, parameter.name + ADAPTED: adapters}
            y = Linear(self._kernels, own, parameter.name, by_rows)(x, rows)
            # A device has some of each fused part, so the parts are put together separately.
            return jnp.split(y, np.cumsum(sizes)[:-1], axis=1) if tp_size > 1 else [y]

        if by_rows:
            x = jnp.pad(x, [(0, 0), (0, sharding.size(inputs) * tp_size - x.shape[1])])
        adapters, adapter_specs = self._adapted(placed, len(x), lookup=False)
        specs = (_BY_FEATURES if by_rows else _WHOLE, _WHOLE, adapter_specs)
        run = self._on_devices(multiply, [placed], specs, _BY_FEATURES if by_columns else _WHOLE)
        parts = run(x, rows, adapters)
        if tp_size > 1:
            parts = [y[:, : axis.size] for y, axis in zip(parts, outputs, strict=True)]
        return jnp.concatenate(parts, axis=1)

    def embed(self, placed: Placement, ids: jax.Array) -> jax.Array:
        def look_up(own: Parameters, ids: jax.Array, adapters: Any) -> jax.Array:
            parameter = placed.parameter
            return embed(self._kernels, own[parameter.name], parameter.parts[0], ids, adapters)

        adapters, specs = self._adapted(placed, len(ids), lookup=True)
        return self._on_devices(look_up, [placed], (_WHOLE, specs), _WHOLE)(ids, adapters)

    def experts(
        self,
        placements: list[Placement],
        x: jax.Array,
        chosen: jax.Array,
        gates: jax.Array,
        rows: jax.Array,
    ) -> jax.Array:
        """Runs the `chosen` [T, K] experts. `placements` are gate and up, and down."""
        spec = self._layout.config.blocks(ExpertsSpec)[placements[0].parameter.layer or 0]
        # Logits by which our router makes the same choices, in the same order.
        ranks = jax.nn.one_hot(chosen, spec.count) * jnp.arange(chosen.shape[1], 0, -1)[:, None]

        def mix(own: Parameters, x: jax.Array, logits: Any, gates: Any, rows: Any) -> jax.Array:
            named = dict(zip(("gate_up", "down"), own.values(), strict=True))
            routes = route(self._kernels, spec, logits, rows)._replace(gates=gates)
            y = run_experts(self._kernels, named, x, routes, rows, jnp.int32(0))
            return all_reduce(y, self._kernels.sharding)

        run = self._on_devices(mix, placements, (_WHOLE,) * 4, _WHOLE)
        return run(x, ranks.sum(axis=1), gates, rows)

    def attention(
        self,
        scales: list[Placement],
        qkv: tuple[jax.Array, ...],
        pool: jax.Array,
        batch: Batch,
        first_page: int,
        spec: AttentionSpec,
    ) -> tuple[jax.Array, jax.Array]:
        """The output and the new pool. The output and each of `qkv` are [T, heads, size]."""
        sharding = self._kernels.sharding
        heads = spec.paged_heads(sharding)

        def attend(own: Parameters, qkv: Any, pool: jax.Array, batch: Batch) -> Any:
            fused = jnp.concatenate(qkv, axis=1)
            fused = jnp.pad(fused, [(0, 0), (0, 0), (0, heads.head_dim - fused.shape[2])])
            scaling = KvScales(heads, own) if own and sharding.kv_is_fp8 else None
            fused = scaling.before(fused) if scaling else fused
            mixed, pool = self._kernels.attention(fused, pool, batch, jnp.int32(first_page), spec)
            return (scaling.after(mixed) if scaling else mixed)[..., : qkv[0].shape[2]], pool

        orders = [self._heads(axis) for axis in (spec.queries, spec.keys, spec.keys)]
        placed = [_in_order(each, order) for each, order in zip(qkv, orders, strict=True)]
        pool_spec = describe(spec.caches(sharding, 1)[0].unit, self._mesh).sharding.spec
        specs = (_BY_FEATURES, pool_spec)
        mixed, pool = self._on_devices(attend, scales, (*specs, _WHOLE), specs)(placed, pool, batch)
        return _in_order(mixed, [orders[0].index(n) for n in range(qkv[0].shape[1])]), pool

    def _adapted(self, placed: Placement, rows: int, lookup: bool) -> tuple[LowRank | None, Any]:
        """The adapters at a matrix, and how they are sharded."""
        site = self._adapters.site(placed.parameter, lookup)
        own = self._adapters.adapters(placed.parameter, lookup)
        if site is None or own is None:
            return None, None
        # A model may give a layer several rows for each token, such as one for each head.
        if rows % len(own.slots):
            raise LookupError(f"{placed.parameter.name} is not used token by token, as LoRA needs")
        own = replace(own, slots=own.slots.repeat(rows // len(own.slots)))
        down, up = (
            describe(self._adapter_arrays[site.key + suffix], self._mesh).sharding.spec
            for suffix in (DOWN, UP)
        )
        return own, replace(jax.tree.map(lambda _: _WHOLE, own), down=down, up=up)

    def _heads(self, axis: Heads) -> list[int]:
        """The head in each place of each device. Padding, whose result is dropped, repeats one."""
        sharding = self._layout.sharding
        places = sharding.heads(axis)
        shares = (sharding.share(axis, device) for device in range(self._layout.tp_size))
        held = ([*range(share.start // axis.each, share.stop // axis.each)] for share in shares)
        return [head for own in held for head in own + [-1] * (places - len(own))]

    def _on_devices(
        self, function: Callable[..., _T], placements: list[Placement], in_specs: Any, out: Any
    ) -> Callable[..., _T]:
        """Shards `function`, which takes a device's part of those parameters, then the rest."""
        arrays = {key: array for placed in placements for key, array in placed.arrays.items()}

        def with_parameters(weights: Mapping[str, jax.Array], *arguments: Any) -> Any:
            return function(as_parameters(self._layout.sharding, weights, placements), *arguments)

        run: Callable[..., Any] = with_parameters
        if self._layout.tp_size > 1:
            specs = {key: describe(each, self._mesh).sharding.spec for key, each in arrays.items()}
            run = jax.shard_map(
                run, mesh=self._mesh, in_specs=(specs, *in_specs), out_specs=out, check_vma=False
            )
        return lambda *arguments: run({key: self._weights[key] for key in arrays}, *arguments)


def _in_order(heads: jax.Array, order: list[int]) -> jax.Array:
    return heads if order == [*range(heads.shape[1])] else heads[:, np.array(order)]

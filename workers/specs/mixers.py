"""The kinds of mixer, which is the block of a layer that lets a token see those before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from workers.errors import CheckpointError
from workers.specs.backends import LocalArray, PagedHeads, ceil_div
from workers.specs.layers import BlockSpec, CacheSpec, tail_cache
from workers.specs.parameters import Describer, Parameter
from workers.specs.rope import Rope
from workers.specs.tensors import Cut, Features, HeadFeatures, Heads, Sharding, Tensor


@dataclass(frozen=True)
class KvScaleNames:
    """The checkpoint's scales for an fp8 KV cache, by their names within a layer."""

    keys: str
    values: str
    per_head: bool


@dataclass(frozen=True)
class GroupedQuerySpec(BlockSpec):
    """What the kinds of attention share: query heads in groups, each with a key and a value."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    paged: ClassVar[bool] = False  # Whether heads are padded for the paged attention kernel.

    @property
    def queries(self) -> Heads:
        return Heads(self.num_heads, self.head_dim, self.num_kv_heads, paged=self.paged)

    @property
    def keys(self) -> Heads:
        """The axis of the keys, and that of the values."""
        return replace(self.queries, count=self.num_kv_heads, shared=True)

    def scratch(self, sharding: Sharding, hidden_size: int) -> int:
        return 4 * sharding.size(self.queries)


@dataclass(frozen=True)
class AttentionSpec(GroupedQuerySpec):
    """Grouped-query attention over a paged KV cache."""

    paged = True
    window: int | None = None  # None attends to everything.
    scale: float | None = None  # Of scores. None is one over the root of the head size.
    cap: float | None = None  # Scores become `cap * tanh(score / cap)`.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    kv_scales: KvScaleNames | None = None
    input_size: int | None = None  # None is the hidden size.

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)

    def paged_heads(self, sharding: Sharding) -> PagedHeads:
        kv_heads, head_dim = sharding.heads(self.keys), sharding.head_dim(self.keys)
        per_page = sharding.backend.heads_per_page(kv_heads, head_dim, sharding.kv_is_fp8)
        return PagedHeads(sharding.heads(self.queries), kv_heads, head_dim, per_page)

    def weights(self, own: Describer) -> Iterator[Parameter]:
        module = own.names.attention
        axes = {"q": self.queries, "k": self.keys, "v": self.keys}
        qkv = {f"{module}.{kind}_proj": axis for kind, axis in axes.items()}
        inputs = Features(self.input_size or own.hidden.size)
        yield from own.linear("qkv", qkv, inputs, self.qkv_bias)
        for kind in "qk" if self.qk_norm else "":
            yield own.norm(f"{kind}_norm", f"{module}.{kind}_norm", HeadFeatures(self.head_dim))
        yield from self.scale_weights(own)
        yield from own.linear("out", {f"{module}.o_proj": own.hidden}, self.queries, self.out_bias)

    def scale_weights(self, own: Describer) -> Iterator[Parameter]:
        if scales := self.kv_scales:
            block = (self.head_dim if scales.per_head else None,)
            # One tensor may serve for both.
            for stored, name in {scales.values: "v_scale", scales.keys: "k_scale"}.items():
                yield Parameter(name, (Tensor(own.path(stored), (self.keys,), block),), own.layer)

    def caches(self, sharding: Sharding, page_size: int) -> list[CacheSpec]:
        page = sharding.backend.kv_page(self.paged_heads(sharding), page_size, sharding.kv_item)
        return [CacheSpec("pool", "pages", page)]


@dataclass(frozen=True)
class Indexer:
    """Picks the blocks of tokens that a query attends to."""

    heads: int
    head_dim: int
    ratio: int  # The tokens in a block.
    blocks: int  # How many a query attends to.


@dataclass(frozen=True)
class SparseAttentionSpec(GroupedQuerySpec):
    """Attention to the blocks that an indexer picks, with normed heads and a gated output."""

    indexer: Indexer
    bias: bool = False

    def weights(self, own: Describer) -> Iterator[Parameter]:
        module, indexer = own.names.attention, self.indexer
        gated = replace(self.queries, each=2 * self.head_dim)  # Each query is followed by its gate.
        axes = {"q": gated, "k": self.keys, "v": self.keys}
        qkv = {f"{module}.{kind}_proj": axis for kind, axis in axes.items()}
        yield from own.linear("qkv", qkv, own.hidden, self.bias)
        probes_and_key = Features((indexer.heads + 1) * indexer.head_dim)
        index = {f"{module}.indexer.index_qk_proj": probes_and_key}
        yield from own.linear("index", index, own.hidden, delicate=True)
        for kind in "qk":
            yield own.norm(f"{kind}_norm", f"{module}.{kind}_norm", Features(self.head_dim))
            norm = f"{module}.indexer.{kind}_layernorm"
            yield own.norm(f"index_{kind}_norm", norm, Features(indexer.head_dim))
        yield from own.linear("out", {f"{module}.o_proj": own.hidden}, self.queries, self.bias)

    def caches(self, sharding: Sharding, page_size: int) -> list[CacheSpec]:
        held_as, indexer = sharding.backend.cache_dtype, self.indexer
        kv = LocalArray((page_size, 2 * sharding.size(self.keys)), held_as(sharding.kv_item), 1)
        shape = (page_size // indexer.ratio, indexer.head_dim)
        return [
            CacheSpec("kv", "pages", kv),
            CacheSpec("index", "pages", LocalArray(shape, held_as(sharding.dtype), None)),
            tail_cache("index_tail", indexer.ratio - 1, indexer.head_dim),
        ]


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """A gated delta net: linear attention, with a matrix of state for each request and head.

    Its tensors with [n] in their names are the nth run of rows of a stored one. A convolution
    counts as a vector, with each channel's taps side by side.
    """

    keys: Heads  # And queries.
    values: Heads
    taps: int  # Of the convolution before it.
    gate: Literal["sigmoid", "silu"]

    @property
    def qkv(self) -> tuple[Heads, Heads, Heads]:
        return self.keys, self.keys, self.values

    def weights(self, own: Describer) -> Iterator[Parameter]:
        module, one_each = own.names.delta_net, replace(self.values, each=1)
        qkv = {f"{module}.in_proj_qkv[{n}]": heads for n, heads in enumerate(self.qkv)}
        yield from own.linear("qkvz", qkv | {f"{module}.in_proj_z": self.values}, own.hidden)
        rates = {f"{module}.in_proj_b": one_each, f"{module}.in_proj_a": one_each}
        yield from own.linear("rates", rates, own.hidden, delicate=True)
        taps = (replace(heads, each=heads.each * self.taps) for heads in self.qkv)
        yield own.vector("taps", {f"{module}.conv1d[{n}].weight": h for n, h in enumerate(taps)})
        yield own.vector("decay", {f"{module}.A_log": one_each, f"{module}.dt_bias": one_each})
        yield own.norm("value_norm", f"{module}.norm", Features(self.values.each))
        yield from own.linear("out", {f"{module}.out_proj": own.hidden}, self.values)

    def cuts(self, own: Describer, name: str, shape: tuple[int, ...] | None) -> list[Cut] | None:
        """Queries, keys and values are stored together, and are sharded apart."""
        module, _, leaf = name.rpartition(".")
        if module not in (f"{own.names.delta_net}.in_proj_qkv", f"{own.names.delta_net}.conv1d"):
            return None
        module, sizes = own.path(module), [heads.size for heads in self.qkv]
        block = 1 if leaf == "weight" else own.scale_rows()
        if shape is None or block is None:
            return [Cut(f"{module}[{n}].{leaf}", shape or ()) for n in range(len(sizes))]
        if sizes[0] % block:
            raise CheckpointError(f"{module} would have to be cut through its blocks of fp8")
        sizes = [ceil_div(size, block) for size in sizes]
        if shape[:1] != (sum(sizes),):
            raise CheckpointError(
                f"{module}.{leaf} is {list(shape)}, but should have {sum(sizes)} rows"
            )
        width, found = math.prod(shape[1:]), []
        for number, rows in enumerate(sizes):
            part = (rows * width,) if module.endswith("conv1d") else (rows, *shape[1:])
            found.append(Cut(f"{module}[{number}].{leaf}", part, sum(sizes[:number]) * width))
        return found

    def caches(self, sharding: Sharding, page_size: int) -> list[CacheSpec]:
        state = (1, sharding.heads(self.values), self.keys.each, self.values.each)
        return [
            CacheSpec("delta", "state", LocalArray(state, "float32", 1)),
            tail_cache("delta_tail", self.taps - 1, sum(map(sharding.size, self.qkv)), 1),
        ]

    def scratch(self, sharding: Sharding, hidden_size: int) -> int:
        return 6 * sum(map(sharding.size, self.qkv)) + 4 * sharding.size(self.values)

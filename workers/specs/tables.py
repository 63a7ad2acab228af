"""Per-layer embeddings of hashed n-grams: the block, its table's tensors, and their arrays."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from workers.checkpoint.reader import STORED_DTYPES, StoredTensor
from workers.errors import CheckpointError
from workers.specs.backends import LocalArray, ceil_div, round_up
from workers.specs.config import ModelConfig
from workers.specs.layers import BlockSpec, CacheSpec, tail_cache
from workers.specs.layout import Layout
from workers.specs.parameters import Describer, Parameter
from workers.specs.tensors import STORED_FP8, Cut, Features, Sharding

Stored = Mapping[str, StoredTensor]

TABLE_MODULE = "ple.ple_embedding.ngram_embedding"
_DTYPES = ("F8_E4M3", "BF16", "F16", "F32")
_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


@dataclass(frozen=True)
class NgramSpec(BlockSpec):
    """Adds to every residual stream what a table holds for a token's n-grams: a row for each head.

    The table is not among its weights, since it may stay on disk.
    """

    rows: int
    width: int
    dtype: str  # As safetensors spells it.
    order: int  # The tokens of the longest n-gram.
    heads: int
    taps: int
    eos_id: int
    streams: int
    hidden_size: int

    @property
    def row_bytes(self) -> int:
        return self.width * STORED_DTYPES[self.dtype].itemsize

    @property
    def bits_dtype(self) -> str:
        """The integers in which rows cross to the device, which no back end would widen."""
        return f"uint{8 * STORED_DTYPES[self.dtype].itemsize}"

    def program(self) -> BlockSpec:
        return replace(self, rows=0)

    def weights(self, own: Describer) -> Iterator[Parameter]:
        streams = Features(self.streams * self.hidden_size)
        if self.dtype in STORED_FP8:
            yield own.vector("table_scale", {f"{TABLE_MODULE}.weight_scale": Features(1)})
        outputs = {"ple.key_proj": streams, "ple.value_proj": own.hidden}
        yield from own.linear("table_kv", outputs, Features(self.heads * self.width))
        for kind in ("key", "query", "conv"):
            yield own.norm(f"table_{kind}_norm", f"ple.norm_{kind}", streams)
        yield own.vector("table_taps", {"ple.conv1d.weight": Features(streams.size * self.taps)})

    def cuts(self, own: Describer, name: str, shape: tuple[int, ...] | None) -> list[Cut] | None:
        """The convolution and the scale count as vectors."""
        if name not in ("ple.conv1d.weight", f"{TABLE_MODULE}.weight_scale"):
            return None
        return [Cut(own.path(name), (math.prod(shape or ()),))]

    def caches(self, sharding: Sharding, page_size: int) -> list[CacheSpec]:
        length = (self.taps - 1) * self.order
        return [tail_cache("table_tail", length, self.streams * self.hidden_size)]


def table_name(layer: int) -> str:
    return f"model.layers.{layer}.{TABLE_MODULE}"


def constant_names(layer: int) -> list[str]:
    """The names of the hash's multipliers, its heads' sizes and their first rows."""
    return [f"{table_name(layer).rpartition('.')[0]}.{name}" for name in _CONSTANTS]


def table_shards(stored: Stored, layer: int) -> dict[str, StoredTensor]:
    """A table's stored shards, in the order of their rows."""
    pattern = re.compile(rf"{re.escape(table_name(layer))}(?:\.shard_(\d+))?\.weight")
    found = [(int(m[1] or 0), name) for name in stored if (m := pattern.fullmatch(name))]
    return {name: stored[name] for _, name in sorted(found)}


def stage_tables(config: ModelConfig, layers: range) -> dict[int, NgramSpec]:
    """The tables of these layers, by layer."""
    return {layer: table for layer, table in config.blocks(NgramSpec).items() if layer in layers}


def table_bytes(config: ModelConfig, layers: range) -> int:
    return sum(table.rows * table.row_bytes for table in stage_tables(config, layers).values())


def table_key(layer: int) -> str:
    """The key of a table among the weights, and of its rows or their ids among the inputs."""
    return f"{layer}.table"


def table_arrays(layout: Layout, layers: range) -> dict[str, LocalArray]:
    """The arrays of tables that are on the devices. Each device has a range of the rows."""
    arrays, tables = {}, {} if layout.tables_on_disk else stage_tables(layout.config, layers)
    for layer, table in tables.items():
        shape = (ceil_div(table.rows, layout.tp_size), round_up(table.width, layout.backend.lanes))
        arrays[table_key(layer)] = LocalArray(shape, table.bits_dtype, 0)
    return arrays


def table_inputs(layout: Layout, layers: range) -> dict[str, tuple[int, str]]:
    """What the host gives a step for each token, rows or their ids: a length and a dtype by key."""
    return {
        table_key(layer): (table.heads * table.width, table.bits_dtype)
        if layout.tables_on_disk
        else (table.heads, "int32")
        for layer, table in stage_tables(layout.config, layers).items()
    }


def match_tables(config: ModelConfig, stored: Stored) -> tuple[ModelConfig, set[str]]:
    """The config with its tables' dtype, and the names of their tensors, apart from scales."""
    names, dtypes = set[str](), set[str]()
    for layer, tables in config.blocks(NgramSpec).items():
        shards = table_shards(stored, layer)
        _check_shards(tables, table_name(layer), tables.rows, shards)
        lengths = (tables.order, tables.heads, tables.heads)
        for name, length in zip(constant_names(layer), lengths, strict=True):
            if name not in stored:
                raise CheckpointError(f"the checkpoint lacks {name}, which a table's hash needs")
            if (stored[name].dtype, stored[name].shape) != ("I64", (length,)):
                raise CheckpointError(f"{name} must be {length} integers of 64 bits")
        names |= {*shards, *constant_names(layer)}
        dtypes |= {shard.dtype for shard in shards.values()}
    if len(dtypes) > 1:
        raise CheckpointError(f"the shards of {TABLE_MODULE} mix {' and '.join(sorted(dtypes))}")
    return config.with_blocks(NgramSpec, dtype=dtypes.pop()) if dtypes else config, names


def _check_shards(tables: NgramSpec, table: str, rows: int, shards: Stored) -> None:
    for name, shard in shards.items():
        if shard.dtype not in _DTYPES:
            raise CheckpointError(
                f"{name} is {shard.dtype}, not {' or '.join(_DTYPES)}. Tables in 4 bits are not "
                "supported."
            )
        if shard.shape[1:] != (tables.width,):
            raise CheckpointError(f"{name} is {list(shard.shape)}, but a row has {tables.width}")
    held = sum(shard.shape[0] for shard in shards.values())
    numbered = [f"{table}.shard_{number}.weight" for number in range(len(shards) + (held < rows))]
    missing = [name for name in numbered if name not in shards]
    if missing and f"{table}.weight" not in shards:
        raise CheckpointError(
            f"the checkpoint lacks {missing[0]}: its shards have {held} of the table's {rows} rows"
        )
    if held != rows:
        raise CheckpointError(f"{table} has {held} rows, but config.json gives it {rows}")

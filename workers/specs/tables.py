"""The tensors of a hashed n-gram table, and what it takes on a device."""

import re
from collections.abc import Mapping
from dataclasses import replace

from workers.checkpoint.headers import STORED_DTYPES, StoredTensor
from workers.errors import CheckpointError
from workers.specs.config import ModelConfig, Tables
from workers.specs.hybrid_weights import TABLE_MODULE
from workers.specs.layout import LANES, Layout, LocalArray, ceil_div, round_up

Stored = Mapping[str, StoredTensor]

_DTYPES = ("F8_E4M3", "BF16", "F16", "F32")
_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


def table_name(layer: int) -> str:
    return f"model.layers.{layer}.{TABLE_MODULE}"


def constant_names(layer: int) -> list[str]:
    """Of the hash's multipliers, its heads' sizes and their first rows."""
    return [f"{table_name(layer).rpartition('.')[0]}.{name}" for name in _CONSTANTS]


def table_shards(stored: Stored, layer: int) -> dict[str, StoredTensor]:
    """In the order of their rows."""
    pattern = re.compile(rf"{re.escape(table_name(layer))}(?:\.shard_(\d+))?\.weight")
    found = [(int(m[1] or 0), name) for name in stored if (m := pattern.fullmatch(name))]
    return {name: stored[name] for _, name in sorted(found)}


def row_bytes(tables: Tables) -> int:
    return tables.width * STORED_DTYPES[tables.dtype].itemsize


def table_rows(config: ModelConfig, layers: range) -> dict[int, int]:
    """The number of rows in each table of these layers, by layer."""
    every = config.tables.rows_by_layer if config.tables else {}
    return {layer: rows for layer, rows in every.items() if layer in layers}


def table_bytes(config: ModelConfig, layers: range) -> int:
    return (
        sum(table_rows(config, layers).values()) * row_bytes(config.tables) if config.tables else 0
    )


def table_key(layer: int) -> str:
    """Of a table among a stage's weights, and of its rows or their ids among a step's inputs."""
    return f"{layer}.table"


def bits_dtype(tables: Tables) -> str:
    """Rows cross to the device as they are stored, in integers that no back end would widen."""
    return f"uint{8 * STORED_DTYPES[tables.dtype].itemsize}"


def table_arrays(layout: Layout, layers: range) -> dict[str, LocalArray]:
    """For tables that are on the devices. Each has a range of the rows."""
    if (tables := layout.config.tables) is None or layout.tables_on_disk:
        return {}
    width = round_up(tables.width, LANES if layout.style == "tpu" else 1)
    return {
        table_key(layer): LocalArray((ceil_div(rows, layout.tp_size), width), bits_dtype(tables), 0)
        for layer, rows in table_rows(layout.config, layers).items()
    }


def table_inputs(layout: Layout, layers: range) -> dict[str, tuple[int, str]]:
    """What the host gives a step for each token: a length and a dtype, by key."""
    if (tables := layout.config.tables) is None:
        return {}
    each = (tables.heads, "int32")
    if layout.tables_on_disk:
        each = (tables.heads * tables.width, bits_dtype(tables))
    return {table_key(layer): each for layer in table_rows(layout.config, layers)}


def match_tables(config: ModelConfig, stored: Stored) -> tuple[ModelConfig, set[str]]:
    """The config with its tables' dtype, and the names of their tensors, apart from scales."""
    if config.hybrid is None or (tables := config.tables) is None:
        return config, set()
    names, dtypes = set[str](), set[str]()
    for layer, rows in tables.rows_by_layer.items():
        shards = table_shards(stored, layer)
        _check_shards(tables, table_name(layer), rows, shards)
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
    hybrid = replace(config.hybrid, tables=replace(tables, dtype=dtypes.pop()))
    return replace(config, hybrid=hybrid), names


def _check_shards(tables: Tables, table: str, rows: int, shards: Stored) -> None:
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

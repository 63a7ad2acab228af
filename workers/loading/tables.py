"""Gets a stage's tables ready: on its devices, or on its host's disk."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from workers.checkpoint.index import open_reader
from workers.checkpoint.reader import Reader
from workers.checkpoint.sources import OnProgress
from workers.loading import global_arrays
from workers.loading.shard_buffers import open_shard_buffer
from workers.messages.startup import LoadReport, StagePlan
from workers.specs.tables import NgramSpec, stage_tables, table_arrays, table_key, table_shards
from workers.tables.fetching import strips
from workers.tables.lookups import Lookups
from workers.tables.opening import MadeUpRows, open_table

_MADE_UP_ROWS = 1 << 14


def load_tables(
    plan: StagePlan, mesh: Mesh, report: LoadReport, on_progress: OnProgress
) -> tuple[Lookups | None, dict[str, jax.Array], LoadReport]:
    """Returns further weights, and the stage's report with what the tables add to it."""
    tables, weights, arrays = [], {}, table_arrays(plan.layout, plan.layers)
    for layer, spec in stage_tables(plan.layout.config, plan.layers).items():
        table, pieces, fetched = open_table(plan, layer, spec, on_progress)
        tables.append(table)
        if array := arrays.get(table_key(layer)):
            reader = open_reader(plan.checkpoint.source, on_progress) if plan.checkpoint else None
            shards = []
            for rank, device in global_arrays.local_devices(mesh).items():
                buffer, top = open_shard_buffer(array, device, plan.layout.backend), 0
                own = range(spec.rows)[rank * array.shape[0] : (rank + 1) * array.shape[0]]
                for strip in _strips(plan, reader, layer, own):
                    buffer.write((top, 0), strip.view(array.dtype))
                    top += len(strip)
                    on_progress("loading a table", own.start + top, spec.rows)
                shards.append(buffer.finish())
            weights[table_key(layer)] = global_arrays.join(array, mesh, shards)
            fetched += reader.bytes_read if reader else 0
        pieces = [*report.pieces, *pieces]
        report = replace(report, pieces=tuple(pieces), bytes_read=report.bytes_read + fetched)
    return Lookups(tables) if tables else None, weights, report


def _strips(
    plan: StagePlan, reader: Reader | None, layer: int, rows: range
) -> Iterator[NDArray[Any]]:
    if plan.checkpoint is None or reader is None:
        made_up = MadeUpRows(plan.layout.config.blocks(NgramSpec)[layer])
        for top in rows[::_MADE_UP_ROWS]:
            yield made_up.read(np.arange(top, min(top + _MADE_UP_ROWS, rows.stop)))
        return
    reads, first = [], 0
    for name, shard in table_shards(plan.checkpoint.tensors, layer).items():
        top, bottom = max(rows.start - first, 0), min(rows.stop - first, shard.shape[0])
        reads += strips(name, shard, top, bottom)
        first += shard.shape[0]
    with closing(reader.stream(reads)) as found:
        yield from found

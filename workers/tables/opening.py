"""Opens a stage's tables, and reads only a few of their rows."""

from contextlib import closing
from pathlib import Path

import numpy as np

from workers.checkpoint.headers import STORED_DTYPES
from workers.checkpoint.index import open_reader
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.sources import OnProgress
from workers.errors import CheckpointError
from workers.loading.digests import checksum, name_key, scramble
from workers.messages.startup import Checkpoint, Piece, StagePlan
from workers.specs.tables import NgramSpec, constant_names, table_key, table_name, table_shards
from workers.tables.fetching import default_folder, local_segments
from workers.tables.hashing import NgramHash
from workers.tables.lookups import Rows, Table
from workers.tables.row_store import Bytes, FileCutShort, Ids, RowStore


class MadeUpRows:
    """Each element follows from its row and column."""

    rows_read = 0

    def __init__(self, tables: NgramSpec) -> None:
        self._levels = np.linspace(-1, 1, 256).astype(STORED_DTYPES[tables.dtype])
        self._columns = scramble(np.arange(tables.width, dtype=np.uint64))

    def read_ahead(self, ids: Ids) -> None:
        """There is nothing to wait for."""

    def reopen(self) -> None:
        """Nor anything that could break."""

    def read(self, ids: Ids) -> Bytes:
        keys = scramble(ids.astype(np.uint64))[..., None] * self._columns
        rows: Bytes = self._levels[keys >> np.uint64(56)].view(np.uint8)
        return rows


def open_table(
    plan: StagePlan, layer: int, tables: NgramSpec, on_progress: OnProgress
) -> tuple[Table, list[Piece], int]:
    """The table, what it adds to the fingerprint, and the bytes that it fetched."""
    checkpoint, rows, name = plan.checkpoint, tables.rows, table_name(layer)
    if checkpoint is None:
        sizes = np.full(tables.heads, rows // tables.heads)
        multipliers = scramble(np.arange(tables.order, dtype=np.uint64)).view(np.int64) >> 24 | 1
        constants = [multipliers, sizes, np.cumsum(sizes) - sizes]
    else:
        constants = _read_constants(checkpoint, layer, rows, on_progress)
    # Its rows are not read, so its shape and dtype stand for them, wherever it is placed.
    pieces = [Piece(name, Region(0, rows, 0, tables.width), name_key(f"{rows} {tables.dtype}"))]
    for each, values in zip(constant_names(layer), constants, strict=True):
        region = Region(0, len(values), 0, 1)
        pieces.append(Piece(each, region, checksum(each, region, values[:, None])))

    store: Rows | None = None
    fetched = 0
    if plan.layout.tables_on_disk and checkpoint is None:
        store = MadeUpRows(tables)
    elif plan.layout.tables_on_disk and checkpoint is not None:
        folder = Path(plan.table_folder or default_folder()).expanduser()
        shards = table_shards(checkpoint.tensors, layer)
        segments, fetched = local_segments(checkpoint.source, shards, folder, on_progress)
        try:
            store = RowStore(segments, tables.row_bytes)
        except (FileCutShort, OSError) as error:
            raise CheckpointError(f"cannot map {name}: {error}") from error
    multipliers, sizes, offsets = constants
    hashed = NgramHash(multipliers, sizes, offsets, tables.eos_id)
    is_copy = checkpoint is not None and checkpoint.source.streams
    return Table(table_key(layer), tables, hashed, store, is_copy), pieces, fetched


def _read_constants(
    checkpoint: Checkpoint, layer: int, rows: int, on_progress: OnProgress
) -> list[Ids]:
    names, stored = constant_names(layer), checkpoint.tensors
    reads = [Read(name, stored[name], Region(0, stored[name].shape[0], 0, 1)) for name in names]
    with closing(open_reader(checkpoint.source, on_progress).stream(reads)) as found:
        multipliers, sizes, offsets = (values[:, 0].copy() for values in found)
    if sizes.min() < 1 or offsets.min() < 0 or (sizes > rows - offsets).any():
        raise CheckpointError(f"{names[1]} and {names[2]} point outside the table's {rows} rows")
    return [multipliers, sizes, offsets]

"""Checks that the embedding or head which PEFT saved beside an adapter is the model's own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.headers import StoredTensor
from workers.checkpoint.index import open_reader, without_download
from workers.checkpoint.reader import Read, Region
from workers.checkpoint.sources import Source, ignore_progress
from workers.errors import CheckpointError
from workers.messages import Checkpoint
from workers.specs.matching import STORED_WIDE

# A table is gigabytes. Training would change its first rows, and new tokens are put in its last.
_ROWS = 512
_ROUNDING = {"rtol": 2**-7, "atol": 1e-6}  # It may have been held in another dtype.


def check_saved_table(
    source: Source, name: str, saved: StoredTensor, base: Checkpoint, original: str
) -> None:
    """PEFT would load it over the model's, which no slot can do."""
    theirs = base.tensors[original]
    if theirs.dtype not in STORED_WIDE or theirs.turned:
        return
    if saved.dtype in STORED_WIDE and saved.shape == theirs.shape:
        rows = _ends(without_download(base.source, theirs.file), original, theirs)
        if np.allclose(_ends(source, name, saved), rows, **_ROUNDING):  # type: ignore[arg-type]
            return
    raise CheckpointError(
        f"{name} differs from the model's {original}: there is no support for added or retrained "
        "vocabulary, or for another base model's"
    )


def _ends(source: Source, name: str, tensor: StoredTensor) -> NDArray[Any]:
    rows, columns = tensor.shape
    spans = [(0, min(_ROWS, rows)), (max(rows - _ROWS, 0), rows)]
    reads = [Read(name, tensor, Region(*span, 0, columns)) for span in spans]
    return np.vstack([*open_reader(source, ignore_progress).stream(reads)]).astype(np.float32)

"""Made-up weights, for trying a deployment without its checkpoint."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.loading.digests import index_keys

_LEVELS = np.linspace(-0.03, 0.03, 256)
_MATRIX_VALUES = _LEVELS.astype(ml_dtypes.bfloat16)
_NORM_VALUES = (1 + _LEVELS).astype(ml_dtypes.bfloat16)


class DummyReader:
    """Each element follows from its name and index, so every layout gets the same model."""

    bytes_read = 0

    def read(self, name: str, region: Region) -> NDArray[Any]:
        row_keys, column_keys = (keys.astype(np.uint32) for keys in index_keys(name, region))
        levels = _NORM_VALUES if name.endswith("norm.weight") else _MATRIX_VALUES
        values = np.empty(region.shape, levels.dtype)
        for top in range(0, len(values), 256):
            rows = slice(top, top + 256)
            values[rows] = levels[np.outer(row_keys[rows], column_keys) >> 24]
        return values

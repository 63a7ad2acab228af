"""Made-up weights, for trying a deployment without its checkpoint."""

import re
from collections.abc import Generator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from workers.checkpoint.reader import Region
from workers.loading.digests import index_keys
from workers.loading.targets import Target

_NORMS = re.compile(r"(norm|\bln_)\w*\.weight$")
_LEVELS = np.linspace(-0.03, 0.03, 256)
_FP8_SCALE = 2**-12
_MATRIX_VALUES = _LEVELS.astype(ml_dtypes.bfloat16)
_NORM_VALUES = (1 + _LEVELS).astype(ml_dtypes.bfloat16)
_FP8_VALUES = (_LEVELS / _FP8_SCALE).astype(ml_dtypes.float8_e4m3fn)
_SCALE_VALUES = ((1 + _LEVELS) * _FP8_SCALE).astype(np.float32)


class MadeUp:
    """Each element follows from its name and index, so every layout gets the same model."""

    bytes_read = 0

    def deliver(
        self, strips: Sequence[tuple[Target, Region]]
    ) -> Generator[tuple[Target, Region, NDArray[Any]], None, None]:
        for target, strip in strips:
            rows, columns = (k.astype(np.uint32) for k in index_keys(target.tensor.name, strip))
            yield target, strip, _levels(target)[np.outer(rows, columns) >> 24]


def _levels(target: Target) -> NDArray[Any]:
    if target.slot.parameter.scales:
        return _SCALE_VALUES if target.tensor.block else _FP8_VALUES
    is_norm = not target.slot.parameter.is_matrix and _NORMS.search(target.tensor.name)
    return _NORM_VALUES if is_norm else _MATRIX_VALUES

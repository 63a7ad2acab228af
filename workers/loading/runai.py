"""A factory of weights that reads a checkpoint with the Run:ai model streamer."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workers.checkpoint.headers import StoredTensor
from workers.errors import CheckpointError

_WINDOW_BYTES = 256 << 20


@dataclass(frozen=True)
class RunaiStreamer:
    root: str
    listed: Mapping[str, StoredTensor]  # By the names in the files.

    def __post_init__(self) -> None:
        if not self.root.startswith(("/", "s3://", "gs://")):
            raise CheckpointError(
                f"--load-format runai_streamer reads folders, s3:// and gs://, not {self.root}"
            )

    def __call__(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
        try:
            from runai_model_streamer import SafetensorsStreamer
        except ImportError as error:
            raise CheckpointError(
                f"--load-format runai_streamer needs the [runai] extra on every host: {error}"
            ) from error
        needed = {name: tensor for name, tensor in self.listed.items() if wanted(name)}
        # By default its buffer may grow to 40 GB. It has to hold the largest tensor.
        largest = max(math.prod(tensor.shape[:1]) * tensor.row_bytes for tensor in needed.values())
        os.environ.setdefault("RUNAI_STREAMER_MEMORY_LIMIT", str(max(largest, _WINDOW_BYTES)))
        with SafetensorsStreamer() as streamer:
            # File by file, because another file may hold a stale tensor of the same name.
            for file in sorted({tensor.file for tensor in needed.values()}):
                names = [name for name, tensor in needed.items() if tensor.file == file]
                path = f"{self.root.rstrip('/')}/{file}"
                streamer.stream_file(path, tensor_names=names, owned=False)
                yield from streamer.get_tensors()

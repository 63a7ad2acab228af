"""A remote checkpoint's files, each pinned to the version that the plan was made from."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from uuid import uuid4

from workers.checkpoint.hub import HubRevision
from workers.checkpoint.remote.objects import Objects, Version
from workers.checkpoint.remote.spans import Window
from workers.checkpoint.sources import OnProgress, ignore_progress
from workers.errors import CheckpointError

_LARGEST_COPY = 512 << 20  # Far more than any tokenizer or index.


@dataclass(frozen=True)
class RemoteSource:
    objects: Objects
    versions: Mapping[str, Version]
    # The hub has a listing, and a cache by commit, for the files that hold no weights.
    revision: HubRevision | None = None
    window: Window = field(default_factory=Window)
    # No copy outlives the source that made it, so none can be stale.
    copies: str = field(default_factory=lambda: uuid4().hex)
    streams = True

    @property
    def name(self) -> str:
        return self.objects.location.name

    def files(self) -> frozenset[str]:
        return self.revision.files() if self.revision else frozenset(self.versions)

    def identity(self, file: str) -> str:
        """Two sources of one name agree on it only if they have the same bytes in that file."""
        version = self.versions[file]
        if self.revision:
            return self.revision.commit
        return repr(version) if version != Version(version.size) else self.copies

    def read_start(self, file: str, length: int) -> tuple[bytes, int]:
        if (version := self.versions.get(file)) is None:  # The hub listed it, and then lacked it.
            raise CheckpointError(f"{self.name} has no {file}")
        data = bytearray(min(length, version.size))
        self.objects.read_into(file, version, 0, memoryview(data))
        return bytes(data), version.size

    def fetch(self, file: str, on_progress: OnProgress = ignore_progress) -> Path:
        if self.revision:
            return self.revision.fetch(file, on_progress)
        size = self.versions[file].size
        if size > _LARGEST_COPY:
            raise CheckpointError(f"{self.name}/{file} has {size} bytes, too many for such a file")
        try:
            path = _scratch() / self.copies / file
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(uuid4().hex)
                partial.write_bytes(self.read_start(file, size)[0])
                partial.replace(path)
        except OSError as error:
            raise CheckpointError(
                f"cannot keep a copy of {self.name}/{file}: {error}. Check TMPDIR."
            ) from error
        return path


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="sliceway-model-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)

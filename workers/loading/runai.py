"""A factory of weights that reads a checkpoint with the Run:ai model streamer."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from workers.checkpoint.reader import StoredTensor
from workers.checkpoint.remote.locations import GcsAccess, S3Access
from workers.checkpoint.remote.opening import reach_bucket
from workers.errors import CheckpointError
from workers.machine import environment

_WINDOW_BYTES = 256 << 20
_MEMORY_LIMIT = "RUNAI_STREAMER_MEMORY_LIMIT"
_PLUGINS = {"s3://": "runai_model_streamer_s3", "gs://": "runai_model_streamer_gcs"}
_NEEDS_THE_EXTRA = "--load-format runai_streamer needs the [runai] extra on every host"


@dataclass(frozen=True)
class RunaiStreamer:
    root: str
    listed: Mapping[str, StoredTensor]  # By the names in the files.

    def __post_init__(self) -> None:
        if not self.root.startswith(("/", *_PLUGINS)):
            raise CheckpointError(
                f"--load-format runai_streamer reads folders, s3:// and gs://, not {self.root}"
            )

    def __call__(self, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
        try:
            from runai_model_streamer import SafetensorsStreamer
        except ImportError as error:
            raise CheckpointError(f"{_NEEDS_THE_EXTRA}: {error}") from error
        needed = {name: tensor for name, tensor in self.listed.items() if wanted(name)}
        limit, access = _memory_limit(needed), self._access()
        # The streamer reads its settings from variables, which the next load must not find.
        with environment({_MEMORY_LIMIT: limit} | _bucket_variables(access)):
            # File by file, because another file may hold a stale tensor of the same name, and
            # because a streamer keeps the keys that it was first given, which may expire.
            for file in sorted({tensor.file for tensor in needed.values()}):
                names = [name for name, tensor in needed.items() if tensor.file == file]
                path = f"{self.root.rstrip('/')}/{file}"
                try:
                    keys = _s3_credentials(access) if isinstance(access, S3Access) else None
                    with SafetensorsStreamer() as streamer:
                        streamer.stream_file(path, keys, tensor_names=names, owned=False)
                        yield from streamer.get_tensors()
                except Exception as error:  # Its errors share no base.
                    raise CheckpointError(
                        f"the Run:ai streamer cannot read {path}: {error}. For its reasons, set "
                        "RUNAI_STREAMER_LOG_TO_STDERR=1; or leave out --load-format."
                    ) from error

    def _access(self) -> S3Access | GcsAccess | None:
        """The settings with which our own reader reaches the bucket, or None for a folder."""
        if (plugin := _PLUGINS.get(self.root[:5])) is None:
            return None
        if find_spec(plugin) is None:
            raise CheckpointError(f"{_NEEDS_THE_EXTRA}: {plugin} is missing")
        return reach_bucket(self.root).access()


def _memory_limit(needed: Mapping[str, StoredTensor]) -> str:
    """The streamer's buffer, which has to hold the largest tensor. Its own default is 40 GB."""
    largest = max((math.prod(t.shape[:1]) * t.row_bytes for t in needed.values()), default=0)
    given = os.environ.get(_MEMORY_LIMIT, "").strip()
    if not given:
        return str(max(largest, _WINDOW_BYTES))
    if not re.fullmatch(r"-1|[0-9]+", given) or 0 < int(given) < largest:
        raise CheckpointError(
            f"{_MEMORY_LIMIT} is {given!r}. Give at least the {largest} bytes of this host's "
            "largest tensor, 0 for just those, or -1 for no limit."
        )
    return given


def _bucket_variables(access: S3Access | GcsAccess | None) -> dict[str, str]:
    """Our settings by the streamer's names. Any RUNAI_* variable that the user has set stays."""
    ours: dict[str, str] = {}
    if isinstance(access, S3Access):
        ours = {
            "AWS_REGION": access.region,
            "AWS_DEFAULT_REGION": access.region,
            "AWS_CA_BUNDLE": access.ca_bundle,
            "AWS_EC2_METADATA_DISABLED": "true",  # It is handed the keys and the region.
            "RUNAI_STREAMER_S3_UNSIGNED": "" if access.keys else "1",
            # By default it puts the bucket's name before the endpoint's.
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0" if access.endpoint else "",
        }
    elif access is not None:
        ours = {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": access.endpoint,
            "GOOGLE_APPLICATION_CREDENTIALS": access.key_file,
            "RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS": "" if access.is_signed else "true",
        }
    theirs = {name for name in os.environ if name.startswith("RUNAI_")}
    return {name: value for name, value in ours.items() if value and name not in theirs}


def _s3_credentials(access: S3Access) -> Any:
    from runai_model_streamer.s3_utils.s3_utils import S3Credentials  # type: ignore[import-untyped]

    # Only empty keys keep its native part from signing with those that it finds.
    keys = access.keys() if access.keys else {}
    return S3Credentials(
        access_key_id=keys.get("access_key_id", ""),
        secret_access_key=keys.get("secret_access_key", ""),
        session_token=keys.get("token"),
        region_name=access.region,
        endpoint=access.endpoint or None,
    )

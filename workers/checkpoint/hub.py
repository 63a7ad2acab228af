"""Checkpoints on the Hugging Face hub, pinned to one revision."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from workers.checkpoint.sources import MODEL, OnProgress, ignore_progress, read_local_start
from workers.errors import CheckpointError

logger = logging.getLogger(__name__)

TIMEOUT_S = 30


@dataclass(frozen=True)
class HubRevision:
    """One commit of a hub repository. Each host caches the files that it fetches."""

    name: str
    commit: str
    listing: frozenset[str]
    token: str | None = field(default=None, repr=False)
    streams = False

    def files(self) -> frozenset[str]:
        return self.listing

    def read_start(self, file: str, length: int) -> tuple[bytes, int]:
        if cached := self.cached(file):
            return read_local_start(cached, length)
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        headers |= {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
        session = hub.get_session()
        with (
            _explained(self.name),
            session.stream(
                "GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True
            ) as response,
        ):
            hub.hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file.
            size = response.headers.get("Content-Range") or response.headers["Content-Length"]
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= length:
                    break
            return bytes(data[:length]), int(size.rpartition("/")[2])

    def fetch(self, file: str, on_progress: OnProgress = ignore_progress) -> Path:
        if cached := self.cached(file):
            return cached

        class Reporter(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                options |= {"disable": False, "file": io.StringIO()}
                super().__init__(*args, **options)  # type: ignore[no-untyped-call]

            def display(self, *args: Any, **options: Any) -> None:
                on_progress(f"downloading {file}", int(self.n), int(self.total or 0))

        with _explained(self.name):
            path = hub.hf_hub_download(
                self.name, file, revision=self.commit, token=self.token, tqdm_class=Reporter
            )
        return Path(path)

    def cached(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(path) if isinstance(path, str) else None


def resolve(name: str, config_file: str = MODEL.config) -> HubRevision:
    """Pins `name` to its latest commit, or to the cached one if the hub cannot be reached."""
    token = hub.get_token()
    with _explained(name):
        try:
            info = hub.HfApi().model_info(name, token=token, timeout=TIMEOUT_S)
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # The HTTP client's errors share no base with the hub's.
            config = hub.try_to_load_from_cache(name, config_file)
            if not isinstance(config, str):
                raise
            cause = "HF_HUB_OFFLINE" if isinstance(error, errors.OfflineModeIsEnabled) else error
            logger.info("Without the hub (%s), only files cached here can be used", cause)
            snapshot = Path(config).parent
            listing = frozenset(path.name for path in snapshot.iterdir())
            return HubRevision(name, snapshot.name, listing, token)
        if info.sha is None:
            raise CheckpointError(f"the hub names no revision of {name}")
        # Fetching by branch records the commit, which is how a later offline start finds it.
        listing = frozenset(sibling.rfilename for sibling in info.siblings or ())
        if config_file in listing:
            hub.hf_hub_download(name, config_file, token=token)
    return HubRevision(name, info.sha, listing, token)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN to a token of that "
            "account."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{name!r} is neither a folder here nor a model on the hub. Check the spelling; for a "
            "private model, set HF_TOKEN."
        ) from error
    except Exception as error:
        raise CheckpointError(
            f"cannot fetch {name} from the hub, and there is no folder of that name: {error}"
        ) from error

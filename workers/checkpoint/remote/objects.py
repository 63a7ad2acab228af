"""Range requests to one location: retried, resumed, and checked against a pinned version."""

import threading
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import obstore
from obstore.exceptions import BaseError
from obstore.store import GCSStore, HTTPStore, S3Store

from workers.checkpoint.remote import retries
from workers.checkpoint.remote.locations import HubFolder, Location
from workers.checkpoint.remote.retries import Backoff, Kind, RequestFailed, Retry
from workers.errors import CheckpointError

Store = S3Store | GCSStore | HTTPStore
_T = TypeVar("_T")

_CHUNK = 1 << 18  # What a request holds in the library's buffers, and what a broken one loses.
_CONNECT_TIMEOUT_S = 30
_REQUEST_TIMEOUT_S = 120
_THROTTLED = (429, 503)


class Version(NamedTuple):
    """What a server says of an object. Its `repr` is hashed into the names of cached tables."""

    size: int
    etag: str | None = None
    generation: str | None = None
    modified: datetime | None = None


class Objects:
    """A client for one location, which threads may share. A copy makes its own connections."""

    def __init__(self, location: Location, retry: Retry) -> None:
        self.location = location
        self.retry = retry
        self._stores: dict[str, Store] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._abandoned = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.location, self.retry)

    def abandon(self) -> None:
        """Makes every request fail at its next chunk or pause."""
        self._abandoned.set()

    def version(self, file: str) -> Version:
        # Not HEAD: its refusals carry no reason, and a link signed for GET does not allow it.
        def ask(store: Store, path: str) -> Version:
            reply = obstore.get(store, path, options={"range": (0, 1)})
            reply.bytes()  # Or the connection could not be used again.
            return self._version(reply.meta)

        try:
            return self._retry(file, ask)
        except RequestFailed as failure:
            if failure.kind not in (Kind.PAST_THE_END, Kind.NO_RANGES):
                raise
            # An empty file has no first byte, and servers differ in how they say so.
            found = self._retry(file, lambda *where: self._version(obstore.head(*where)))
            if found.size:
                raise
            return found

    def names_in(self, folder: str) -> list[str]:
        """The paths of the objects that are directly in a bucket's `folder`."""

        def ask(store: Store, _: str) -> list[str]:
            return [each["path"] for each in obstore.list_with_delimiter(store, folder)["objects"]]

        return self._retry("", ask)

    def read_into(self, file: str, version: Version, start: int, buffer: memoryview) -> None:
        filled = 0

        def read_rest(store: Store, path: str) -> None:
            nonlocal filled
            if filled == len(buffer):
                return
            wanted = (start + filled, start + len(buffer))
            reply = obstore.get(store, path, options={"range": wanted})
            # Not If-Match: some servers ignore it, and it never holds for a weak ETag.
            found = self._version(reply.meta)
            for what, was, now in zip(Version._fields, version, found, strict=True):
                if was != now:
                    raise self._changed(file, f"{what}: {was}, now {now}")
            for chunk in reply.stream(_CHUNK):
                self._check_wanted()
                data = memoryview(chunk)
                if filled + len(data) > len(buffer):
                    raise RequestFailed("it sent more than the range asked for")
                buffer[filled : filled + len(data)] = data
                filled += len(data)
            if filled < len(buffer):
                raise RequestFailed("its reply ended early", Kind.TRANSIENT)

        try:
            self._retry(file, read_rest, lambda: filled)
        except RequestFailed as failure:
            if failure.kind is Kind.MISSING:
                raise self._changed(file, "it is gone") from None
            if failure.kind is Kind.PAST_THE_END:
                raise self._changed(file, "it is shorter") from None
            raise

    def _retry(
        self, file: str, request: Callable[[Store, str], _T], progress: Callable[[], int] = int
    ) -> _T:
        linked = isinstance(self.location, HubFolder)  # Each file has a store of its own.
        key, path = (file, "") if linked else ("", file)
        backoff = Backoff(self.location.name, self._abandoned)
        renewed = False
        may_tell = True  # Whether the server may be saying how long to wait.
        while True:
            done = progress()
            store = None
            try:
                store = self._store(key)
                return request(store, path)
            except RequestFailed as error:
                failure = error
            except (BaseError, OSError, ValueError) as error:
                failure = retries.classify(error, path)
            if progress() > done:
                backoff = Backoff(self.location.name, self._abandoned)
                renewed = False
                may_tell = True
            if may_tell and failure.status in _THROTTLED and isinstance(store, HTTPStore):
                failure = failure.with_wait(_ask_wait(store, path))
                may_tell = bool(failure.wait_s)

            transient = failure.kind in (Kind.TRANSIENT, Kind.NO_CREDENTIALS)
            if linked and store is not None and not transient and not renewed:
                # Servers refuse an expired link in many ways. Another thread may have renewed it.
                if self._stores.get(key) is store:
                    self._stores.pop(key, None)
                renewed = transient = True
            if not (transient and backoff.pause(failure, self.retry)):
                raise self._explained(file, failure, backoff.attempts)

    def _check_wanted(self) -> None:
        if self._abandoned.is_set():
            raise RequestFailed("the load was abandoned")

    def _store(self, key: str) -> Store:
        # Connecting may call the hub. If that is silent, threads must not each wait it out in turn.
        lock = self._locks.setdefault(key, threading.Lock())
        if not lock.acquire(timeout=_CONNECT_TIMEOUT_S):
            raise RequestFailed("it fell silent", Kind.TRANSIENT)
        try:
            self._check_wanted()
            if (store := self._stores.get(key)) is None:
                client = {
                    "allow_http": True,
                    "read_timeout": timedelta(seconds=self.retry.silence_s),
                    "timeout": timedelta(seconds=_REQUEST_TIMEOUT_S),
                    "pool_idle_timeout": timedelta(seconds=5),  # There may be a pool per file.
                }
                # The library's own retries could not be abandoned.
                store = self._stores[key] = self.location.connect(
                    key, client_options=client, retry_config={"max_retries": 0}
                )
            return store
        finally:
            lock.release()

    def _version(self, meta: Any) -> Version:
        if isinstance(self.location, HubFolder):  # Each node of a CDN may tag its copy differently.
            return Version(meta["size"])
        # For a server that gives no time, the library has the start of 1970.
        modified = meta["last_modified"] if meta["last_modified"].timestamp() else None
        return Version(meta["size"], meta["e_tag"], meta["version"], modified)

    def _changed(self, file: str, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.location.name}/{file} has changed since the server started ({how}). Start the "
            "server again, and publish new weights under a new name."
        )

    def _explained(self, file: str, failure: RequestFailed, attempts: int) -> RequestFailed:
        name = self.location.name
        cure = self.location.cure
        where = f"{name}/{file}"
        message = {
            Kind.TRANSIENT: f"cannot read {where} after {attempts} attempts: {failure}",
            Kind.NO_CREDENTIALS: f"this host got no credentials for {name} ({failure}). {cure}",
            Kind.DENIED: f"access to {where} was refused ({failure}). {cure}",
            Kind.MISSING: f"{name} has no {file} ({failure}). Give the folder that holds it.",
            Kind.NO_BUCKET: f"the bucket of {name} does not exist. Check its name and endpoint.",
            Kind.WRONG_REGION: f"cannot read {where}: {failure}. For S3, check AWS_REGION.",
            Kind.NO_RANGES: (
                f"the server of {where} ignores Range, so each host would download all of it. "
                "Use a server that supports ranges, or copy the model to a folder."
            ),
        }.get(failure.kind, f"cannot read {where}: {failure}")
        return RequestFailed(message, failure.kind)


def _ask_wait(store: HTTPStore, path: str) -> float:
    """The seconds that a throttling web server asks for. It takes a request to see the headers."""
    url = f"{store.url.rstrip('/')}/{quote(path)}" if path else store.url
    own: Any = (store.client_options or {}).get("default_headers", {})
    headers = {name: value.decode() for name, value in own.items()}
    return retries.retry_after(retries.peek_headers(url, "GET", headers | {"Range": "bytes=0-0"}))

"""Why a request failed, in words that are safe to show, and when to try it again.

The storage library's messages hold whole URLs, which may be signed, and the server's reply, which
may repeat a key. So only known fragments of them are kept, and the errors are never chained.
"""

import logging
import random
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto
from http.client import HTTPException
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from obstore.exceptions import NotSupportedError

from workers.errors import CheckpointError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_LONGEST_PAUSE_S = 10
_POLL_S = 0.05
_FIRST_ATTEMPTS = 5
_PEEK_TIMEOUT_S = 10


class Kind(Enum):
    TRANSIENT = auto()  # Another attempt may succeed.
    NO_CREDENTIALS = auto()  # The service that issues them failed, which may pass too.
    DENIED = auto()
    MISSING = auto()
    NO_BUCKET = auto()
    WRONG_REGION = auto()
    PAST_THE_END = auto()
    NO_RANGES = auto()
    OTHER = auto()


class RequestFailed(CheckpointError):
    def __init__(
        self, message: str, kind: Kind = Kind.OTHER, status: int | None = None, wait_s: float = 0
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status  # Of the reply, if there was one.
        self.wait_s = wait_s  # As the server asks.

    def with_wait(self, wait_s: float) -> "RequestFailed":
        """The same failure, with the wait that its server asks for if waiting can help."""
        if not wait_s or self.kind is not Kind.TRANSIENT:
            return self
        message = f"{self}, with a request to wait {wait_s:g} s"
        return RequestFailed(message, self.kind, self.status, wait_s)


_BY_STATUS = {
    **dict.fromkeys((401, 403), Kind.DENIED),
    **dict.fromkeys((404, 410), Kind.MISSING),
    **dict.fromkeys((408, 429, *range(500, 600)), Kind.TRANSIENT),
    416: Kind.PAST_THE_END,
}
# S3 gives most of these with status 400.
_BY_CODE = {
    "AuthorizationHeaderMalformed": Kind.WRONG_REGION,
    "IllegalLocationConstraintException": Kind.WRONG_REGION,
    "ExpiredToken": Kind.DENIED,
    "InvalidToken": Kind.DENIED,
    "NoSuchBucket": Kind.NO_BUCKET,
    "RequestTimeout": Kind.TRANSIENT,
}
_BY_FRAGMENT = {
    "redirect without LOCATION": ("it redirects without saying where to", Kind.WRONG_REGION),
    "non-partial response": ("it answers a range with the whole file", Kind.NO_RANGES),
    "TooManyRedirects": ("it redirects in a circle", Kind.OTHER),
    "InvalidCertificate": (
        "its TLS certificate is not trusted; name its authority's in SSL_CERT_FILE",
        Kind.OTHER,
    ),
    "InvalidContentType": ("it does not speak TLS; use http://", Kind.OTHER),
    "dns error": ("its host name cannot be resolved", Kind.TRANSIENT),
    "ConnectionRefused": ("the connection was refused", Kind.TRANSIENT),
    "Unreachable": ("there is no route to it", Kind.TRANSIENT),
    "TimedOut": ("it fell silent", Kind.TRANSIENT),
    "error: Requested ": ("it sent another range than the one asked for", Kind.TRANSIENT),
    "Content-Length": ("its reply has no valid Content-Length", Kind.OTHER),
    "Content-Range": ("its reply has no valid Content-Range", Kind.OTHER),
}


def of_status(status: int, code: str | None = None) -> RequestFailed:
    kind = _BY_CODE.get(code or "") or _BY_STATUS.get(status, Kind.OTHER)
    return RequestFailed(f"HTTP {status} {code or ''}".strip(), kind, status)


def without_urls(text: str) -> str:
    """The start of a library's message, with its URLs left out."""
    return re.sub(r"\w+://\S+", "its URL", text.partition("\n")[0])[:200]


def classify(error: Exception, path: str) -> RequestFailed:
    """The cause of an error in fetching `path`, from its text: one type covers most causes."""
    text = str(error)
    if renewal := re.match(r".*External \w+ credential provider: \w+: (.*)", text):
        return RequestFailed(renewal[1], Kind.NO_CREDENTIALS)  # In our own words.
    failure = _cause(error, text)
    request = re.search(r"Error performing [A-Z]+ (\S+)", text)
    elsewhere = request and not unquote(urlsplit(request[1]).path).endswith(path)
    if elsewhere or "token request" in text:
        return RequestFailed(str(failure), Kind.NO_CREDENTIALS)
    return failure


def _cause(error: Exception, text: str) -> RequestFailed:
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>(\w{1,64})</Code>", text)
        return of_status(int(status[1]), code[1] if code else None)
    if isinstance(error, NotSupportedError):
        return RequestFailed(*_BY_FRAGMENT["non-partial response"])
    if isinstance(error, ValueError):
        return RequestFailed("that is not a valid name for an object")
    for fragment, (cause, kind) in _BY_FRAGMENT.items():
        if fragment in text:
            return RequestFailed(cause, kind)
    if "HTTP error: " in text.partition(": ")[2]:
        return RequestFailed("the connection broke", Kind.TRANSIENT)
    return RequestFailed(without_urls(text))


@dataclass(frozen=True)
class Retry:
    """How long to keep trying a request that makes no progress."""

    attempts: int = 12  # Their pauses add up to 25-50 s. Those told to wait are not counted.
    first_pause_s: float = 0.1
    silence_s: float = 20
    deadline_s: float = 600  # Two of the hub's rate-limit windows, within --startup-timeout.

    @property
    def hasty(self) -> "Retry":
        """Fewer attempts, for a server that has never answered: it is likely misspelt, not busy."""
        return replace(self, attempts=min(self.attempts, _FIRST_ATTEMPTS))


class Backoff:
    """Counts one request's failures in a row, and pauses after each."""

    stops = 0  # How often `end_pauses` has been called.

    def __init__(self, name: str, abandoned: threading.Event | None = None) -> None:
        self._name = name
        self._abandoned = abandoned or threading.Event()
        self._began = time.monotonic()
        self._stops_before = Backoff.stops
        self._counted = 0
        self.attempts = 0

    def pause(self, failure: RequestFailed, retry: Retry) -> bool:
        """Waits for the next attempt. False, at once, if there is to be none."""
        self.attempts += 1
        if not failure.wait_s:
            self._counted += 1
        doubled = retry.first_pause_s * 2 ** min(self.attempts - 1, 30)
        # Hosts that were throttled together must not come back together.
        pause = failure.wait_s + min(doubled, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        end = time.monotonic() + pause
        if end > self._began + retry.deadline_s or self._counted >= retry.attempts:
            return False
        if failure.wait_s:
            logger.warning("Waiting to read %s: %s", self._name, failure)
        while (left := end - time.monotonic()) > 0:
            if self._abandoned.is_set() or Backoff.stops != self._stops_before:
                raise CheckpointError(f"reading {self._name} was abandoned, after {failure}")
            time.sleep(min(left, _POLL_S))
        return True


def end_pauses() -> None:
    """Fails the requests that are being retried. Their threads would hold up an exit."""
    Backoff.stops += 1


def for_each_file(ask: Callable[[str], _T], files: Sequence[str], threads: int) -> dict[str, _T]:
    """The answers by file. After a failure no more are begun: each might wait out its deadline."""
    answers: dict[str, _T] = {}
    failed = threading.Event()

    def run(file: str) -> None:
        try:
            if not failed.is_set():
                answers[file] = ask(file)
        except Exception:
            failed.set()
            raise

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, files))
    return {file: answers[file] for file in files}


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that `Retry-After` or `RateLimit` asks for, or 0. Names are in lower case."""
    waits = [0.0]
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        waits.append(float(after))
    elif until := _timestamp(after):
        # By the server's own clock, which may differ from ours.
        waits.append(until - (_timestamp(headers.get("date", "")) or time.time()))
    # The hub sends this with every reply, also while requests are left.
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        waits.append(limit.reset_in_seconds)
    return max(waits)


def peek_headers(url: str, method: str, headers: Mapping[str, str]) -> dict[str, str]:
    """The headers of a reply, which the storage library does not pass on. Empty if none comes."""
    request = urllib.request.Request(url, method=method)
    for name, value in headers.items():
        request.add_unredirected_header(name, value)
    try:
        reply = urllib.request.urlopen(request, timeout=_PEEK_TIMEOUT_S)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    except (OSError, HTTPException, ValueError):
        return {}
    with reply:
        return {name.lower(): value for name, value in reply.headers.items()}


def _timestamp(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None

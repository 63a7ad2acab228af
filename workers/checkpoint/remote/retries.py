"""When to try a request again: the limits, the pauses, and the waits that servers ask for."""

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
from http.client import HTTPException
from typing import TypeVar

from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from workers.checkpoint.remote.failures import RequestFailed
from workers.errors import CheckpointError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_LONGEST_PAUSE_S = 10
_POLL_S = 0.05
_FIRST_ATTEMPTS = 5
_PEEK_TIMEOUT_S = 10


@dataclass(frozen=True)
class Patience:
    """How long to keep trying a request that brings nothing."""

    attempts: int = 12  # Their pauses add up to 25-50 s. Those told to wait are not counted.
    first_pause_s: float = 0.1
    silence_s: float = 20
    deadline_s: float = 600  # Two of the hub's rate-limit windows, within --startup-timeout.

    @property
    def hasty(self) -> "Patience":
        """For a server that has never answered, which is more likely misspelt than busy."""
        return replace(self, attempts=min(self.attempts, _FIRST_ATTEMPTS))


class Backoff:
    """Counts one request's failures in a row, and pauses after each."""

    stops = 0  # How often `end_pauses` has been called.

    def __init__(self, name: str, abandoned: threading.Event | None = None) -> None:
        self._name = name
        self._abandoned = abandoned or threading.Event()
        self._began = time.monotonic()
        self._stops_before = Backoff.stops
        self._untold = 0
        self.attempts = 0

    def pause(self, failure: RequestFailed, patience: Patience) -> bool:
        """Waits for the next attempt. False, at once, if there is to be none."""
        self.attempts += 1
        if not failure.wait_s:
            self._untold += 1
        doubled = patience.first_pause_s * 2 ** min(self.attempts - 1, 30)
        # Hosts that were throttled together must not come back together.
        pause = failure.wait_s + min(doubled, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        end = time.monotonic() + pause
        if end > self._began + patience.deadline_s or self._untold >= patience.attempts:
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


def told_wait(headers: Mapping[str, str]) -> float:
    """The seconds that `Retry-After` or `RateLimit` asks for, or 0. Names are in lower case."""
    waits = [0.0]
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        waits.append(float(after))
    elif until := _moment(after):
        # By the server's own clock, which may differ from ours.
        waits.append(until - (_moment(headers.get("date", "")) or time.time()))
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


def _moment(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None

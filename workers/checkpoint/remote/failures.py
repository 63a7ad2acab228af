"""Why a request failed, in words that are safe to show.

The storage library's messages hold whole URLs, which may be signed, and the server's reply, which
may repeat a key. So only known fragments of them are kept, and the errors are never chained.
"""

import re
from enum import Enum, auto
from urllib.parse import unquote, urlsplit

from obstore.exceptions import NotSupportedError

from workers.errors import CheckpointError


class Kind(Enum):
    PASSING = auto()  # Another attempt may succeed.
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

    def told(self, wait_s: float) -> "RequestFailed":
        """The same failure, with the wait that its server asks for if waiting can help."""
        if not wait_s or self.kind is not Kind.PASSING:
            return self
        message = f"{self}, with a request to wait {wait_s:g} s"
        return RequestFailed(message, self.kind, self.status, wait_s)


_BY_STATUS = {
    **dict.fromkeys((401, 403), Kind.DENIED),
    **dict.fromkeys((404, 410), Kind.MISSING),
    **dict.fromkeys((408, 429, *range(500, 600)), Kind.PASSING),
    416: Kind.PAST_THE_END,
}
# S3 gives most of these with status 400.
_BY_CODE = {
    "AuthorizationHeaderMalformed": Kind.WRONG_REGION,
    "IllegalLocationConstraintException": Kind.WRONG_REGION,
    "ExpiredToken": Kind.DENIED,
    "InvalidToken": Kind.DENIED,
    "NoSuchBucket": Kind.NO_BUCKET,
    "RequestTimeout": Kind.PASSING,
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
    "dns error": ("its host name cannot be resolved", Kind.PASSING),
    "ConnectionRefused": ("the connection was refused", Kind.PASSING),
    "Unreachable": ("there is no route to it", Kind.PASSING),
    "TimedOut": ("it fell silent", Kind.PASSING),
    "error: Requested ": ("it sent another range than the one asked for", Kind.PASSING),
    "Content-Length": ("its reply has no valid Content-Length", Kind.OTHER),
    "Content-Range": ("its reply has no valid Content-Range", Kind.OTHER),
}


def of_status(status: int, code: str | None = None) -> RequestFailed:
    kind = _BY_CODE.get(code or "") or _BY_STATUS.get(status, Kind.OTHER)
    return RequestFailed(f"HTTP {status} {code or ''}".strip(), kind, status)


def without_urls(text: str) -> str:
    """The start of a library's message."""
    return re.sub(r"\w+://\S+", "its URL", text.partition("\n")[0])[:200]


def classify(error: Exception, path: str) -> RequestFailed:
    """`error` is what the library raised when asked for `path`. It has one type for most causes."""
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
        return RequestFailed("the connection broke", Kind.PASSING)
    return RequestFailed(without_urls(text))

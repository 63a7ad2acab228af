"""What one line of the input asks for. Its body is left for the request path to judge."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator import limits
from sliceway.requests import lone_surrogate

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
LINE_LENGTH = limits.MESSAGE_BYTES

_KEYS = ("custom_id", "method", "url", "body")
# As files for OpenAI, Azure and vLLM write it. It only names the route: nothing is sent there.
_URL = re.compile(
    r"(?:https?://[^/]+)?/?(?:openai/)?(?:deployments/[^/]+/)?(?:v1/)?"
    r"(?P<chat>chat/)?completions/?(?:\?.*)?",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(rb"(-?[0-9]{1,15})\.0+")
_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
_Fields = dict[str, msgspec.Raw]


@dataclass(frozen=True)
class RequestLine:
    number: int
    custom_id: str
    url: str
    body: bytes
    model: str | None
    choices: int  # The places that it takes in the server's queue.


@dataclass(frozen=True)
class BadLine:
    number: int
    custom_id: str | None
    code: str
    message: str
    param: str | None = None


Line = RequestLine | BadLine


def parse_line(number: int, text: str) -> Line:
    """Bytes that could not be decoded are lone surrogates in `text`."""
    custom_id = None

    def bad(code: str, message: str, param: str | None = None) -> BadLine:
        return BadLine(number, custom_id, code, message, param)

    try:
        if len(text) > LINE_LENGTH or len(data := text.encode()) > LINE_LENGTH:
            return bad("line_too_long", f"it is over the limit of {LINE_LENGTH} bytes")
        fields = msgspec.json.decode(data, type=_Fields)
    except UnicodeEncodeError:
        return bad("invalid_encoding", "it is not text in UTF-8 or UTF-16; save the file as UTF-8")
    except RecursionError:
        return bad("invalid_json_line", "it is nested too deeply")
    except ValueError as error:
        custom_id, cause = _explain_json_error(text, error)
        return bad("invalid_json_line", cause)

    custom_id = _peek(fields, "custom_id", str) or None
    for key in ("custom_id", "url", "body"):
        if key not in fields:
            return bad("missing_required_parameter", f"{key} is missing", key)
    if custom_id is None:
        return bad("invalid_value", "custom_id must be a string, and not empty", "custom_id")
    if "method" in fields and (_peek(fields, "method", str) or "").strip().upper() != "POST":
        return bad("invalid_value", "method must be POST", "method")
    if not (route := _URL.fullmatch((_peek(fields, "url", str) or "").strip())):
        return bad("invalid_url", f"url must be {CHAT_URL} or {COMPLETIONS_URL}", "url")
    if (body := _peek(fields, "body", _Fields)) is None:
        return bad("invalid_value", "body must be a JSON object", "body")
    if unknown := [key[:40] for key in fields if key not in _KEYS]:
        message = f"the key {unknown[0]!r} is unknown; a request's parameters go in body"
        return bad("unknown_parameter", message, unknown[0])

    if _peek(body, "stream", bool):
        del body["stream"]  # A record holds the whole answer.
    for key, value in body.items():
        # pandas writes 64.0 in a column of integers that has gaps.
        if whole := _WHOLE_NUMBER.fullmatch(value):
            body[key] = msgspec.Raw(bytes(whole[1]))
    model = _peek(body, "model", str) or None
    url = CHAT_URL if route["chat"] else COMPLETIONS_URL
    return RequestLine(number, custom_id, url, msgspec.json.encode(body), model, _choices(body))


def _explain_json_error(text: str, error: ValueError) -> tuple[str | None, str]:
    """The custom_id of a line that msgspec refused, if it can be read, and what is wrong.

    Python's own parser takes half a character and NaN, so it tells those from broken syntax.
    """
    if text.startswith("["):
        return None, "it is a JSON array; put one object on each line"
    if not text.startswith("{"):
        return None, "it is not one whole JSON object; remove any heading, comment or code fence"
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = {}
    cause = f"it is not one whole JSON object ({error!s:.200})"
    try:
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as half:
        cause = lone_surrogate(ord(half.object[half.start]))
    except ValueError:
        cause = "it has NaN or Infinity, which JSON does not allow; write null for a missing value"
    except RecursionError:
        pass
    custom_id = fields.get("custom_id")
    is_usable = isinstance(custom_id, str) and custom_id.isprintable() and custom_id
    return custom_id if is_usable else None, cause


def _peek(fields: _Fields, key: str, kind: Any) -> Any:
    """None unless it is there and of this kind."""
    try:
        return msgspec.json.decode(fields[key], type=kind)
    except (KeyError, ValueError, RecursionError):
        return None


def _choices(body: _Fields) -> int:
    """A request past the limits is refused before it takes any place."""
    prompts = 1
    if _SEVERAL_PROMPTS.match(body.get("prompt", b"")):
        prompts = len(_peek(body, "prompt", list[msgspec.Raw]) or ())
    n: int = _peek(body, "n", int) or 1
    return n * prompts if n <= limits.SAMPLES and 0 < n * prompts <= limits.CHOICES else 1

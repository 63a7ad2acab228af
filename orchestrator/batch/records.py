"""The output's format. Users store it, and a later run reads it back: see docs/batch.md."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.batch.lines import BadLine, RequestLine

_ID = re.compile(r"batch_req_([0-9a-f]{16})_([1-9][0-9]{0,17})")


@dataclass(frozen=True)
class Reply:
    status: int
    body: dict[str, Any]


@dataclass(frozen=True)
class Receipt:
    """What a record says of where it came from."""

    digest: str
    number: int
    failed: bool
    model: str | None
    fingerprint: str | None  # Of the base model's weights.
    adapter: str | None  # Its digest, if `model` names an adapter.


class _Body(msgspec.Struct):
    model: str | None = None
    system_fingerprint: str | None = None


class _Response(msgspec.Struct):
    body: _Body


class _Record(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: dict[str, Any] | None


def request_id(digest: str, number: int) -> str:
    return f"{digest}_{number}"


def record_start(digest: str) -> bytes:
    """How every record for this input begins."""
    return f'{{"id":"batch_req_{digest}_'.encode()


def reply_record(digest: str, line: RequestLine, reply: Reply) -> bytes:
    name = request_id(digest, line.number)
    response = {"status_code": reply.status, "request_id": name, "body": reply.body}
    error = None
    if fault := reply.body.get("error"):
        code = fault["code"] or fault["type"]
        error = _error(line.number, code, fault["message"], fault["param"])
    return _record(name, line.custom_id, response, error)


def bad_line_record(digest: str, line: BadLine) -> bytes:
    error = _error(line.number, line.code, line.message, line.param)
    return _record(request_id(digest, line.number), line.custom_id, None, error)


def read_record(data: bytes) -> Receipt | None:
    """None unless it is a whole record of ours."""
    try:
        record = msgspec.json.decode(data, type=_Record)
    except (ValueError, RecursionError):
        return None
    if not (match := _ID.fullmatch(record.id)):
        return None
    body = record.response.body if record.response else _Body()
    failed = record.error is not None
    weights, _, adapter = (body.system_fingerprint or "").partition("+")
    return Receipt(match[1], int(match[2]), failed, body.model, weights or None, adapter or None)


def _error(number: int, code: str, message: str, param: str | None) -> dict[str, Any]:
    return {"code": code, "message": f"line {number}: {message}", "param": param, "line": number}


def _record(name: str, custom_id: str | None, response: object, error: object) -> bytes:
    record = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response}
    data = msgspec.json.encode(record | {"error": error})
    # Some readers, such as Python's `splitlines`, would end the line at these.
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"

"""Reads the JSON objects that a request carries as text: schemas, arguments and variables."""

import re
from typing import Any

import msgspec

from orchestrator import limits
from orchestrator.limits import invalid
from sliceway.requests import lone_surrogate

# A first half with no second after it, or a second with no first before it.
_LONE_SURROGATE = re.compile(
    rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})"
)


def read_object(what: str, text: str, most_bytes: int = limits.SCHEMA_BYTES) -> dict[str, Any]:
    limits.check(f"the size in bytes of {what}", len(text.encode()), most_bytes)
    too_deep = invalid(f"{what} is nested too deeply; the limit is {limits.SCHEMA_DEPTH} levels")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = explain_json_error(text.encode(), error)
        raise invalid(f"{what} is not valid JSON: {cause}") from None
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(limits.SCHEMA_DEPTH):
        within = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in within for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def explain_json_error(data: bytes, error: ValueError) -> str:
    """msgspec reports half a character as truncated input, among other things."""
    if lone := _LONE_SURROGATE.search(data.replace(b"\\\\", b"  ")):
        return f"at byte {lone.start()}, {lone_surrogate(int(lone[0][2:], 16))}"
    return f"{error!s:.200}"

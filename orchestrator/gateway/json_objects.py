"""Reads the JSON objects that a request carries as text: schemas, arguments and variables."""

from typing import Any

import msgspec

from orchestrator.gateway import limits
from orchestrator.gateway.refusals import invalid


def read_object(what: str, text: str, most_bytes: int = limits.SCHEMA_BYTES) -> dict[str, Any]:
    limits.check(f"the size in bytes of {what}", len(text.encode()), most_bytes)
    too_deep = invalid(f"{what} is nested too deeply; the limit is {limits.SCHEMA_DEPTH} levels")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise invalid(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(limits.SCHEMA_DEPTH):
        within = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in within for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value

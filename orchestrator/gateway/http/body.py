"""Reads a request's JSON so that no parameter can be overlooked."""

import difflib
from typing import Any

import msgspec

from orchestrator import limits
from orchestrator.gateway.http.errors import BadRequest
from orchestrator.text.json_objects import explain_json_error

# These do not change the result.
_HARMLESS = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user"),
}
# What is not supported, with the values that ask for nothing. Clients often send those.
_NEUTRAL: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "chat_template": [],
    "early_stopping": [False],
    "echo": [False],
    "function_call": ["none"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "reasoning_effort": [],
    "return_tokens_as_token_ids": [False],
    "spaces_between_special_tokens": [True],
    "suffix": [""],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}


class Body:
    """A request's parameters. They are taken out one by one, and any that is left is refused."""

    def __init__(self, data: bytes) -> None:
        # Commas in text count too, but no context holds that many.
        items = data.count(b",") + data.count(b"[") + data.count(b"{")
        limits.check("the number of values in the body", items, limits.BODY_ITEMS)
        try:
            given = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
        except RecursionError:
            raise BadRequest("the body is nested too deeply") from None
        except ValueError as error:
            raise BadRequest(
                f"the body is not valid JSON: {explain_json_error(data, error)}"
            ) from None
        if not isinstance(given, dict):
            raise BadRequest("the body must be a JSON object")
        self._left: dict[str, Any] = given
        self._known: list[str] = []

    def has(self, name: str) -> bool:
        """Whether it is given, even as null, which is otherwise the same as leaving it out."""
        return name in self._left

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        self._known.append(name)
        if (value := self._left.pop(name, None)) is None:
            return default
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except (ValueError, OverflowError) as error:
            raise BadRequest(f"invalid {name}: {error!s:.200}", name) from None

    def need(self, name: str, kind: Any) -> Any:
        if (value := self.take(name, kind)) is None:
            raise BadRequest(f"{name} is missing", name)
        return value

    def finish(self) -> None:
        for name, value in self._left.items():
            if value is None or name in _HARMLESS or value in _NEUTRAL.get(name, ()):
                continue
            name = name[:100]
            near = [] if name in _NEUTRAL else difflib.get_close_matches(name, self._known, 1, 0.8)
            hint = f"; did you mean {near[0]}?" if near else ", and is never just ignored"
            raise BadRequest(f"the parameter {name!r} is not supported{hint}", name)

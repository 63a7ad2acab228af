"""Messages and tools, given in OpenAI's shapes, and their translation into protocol messages.

The functions raise TypeError or ValueError.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from sliceway.v1 import inference_pb2 as pb

Json = Mapping[str, Any]


class Message(TypedDict):
    role: str
    content: str | Sequence[Json] | None  # Text, or parts of text.
    name: NotRequired[str]
    tool_calls: NotRequired[Sequence[Json]]
    tool_call_id: NotRequired[str]
    reasoning_content: NotRequired[str]


Messages = Sequence[Message | Json]

# Replies have these, and are often sent back as they came. They mean nothing to a model.
_ECHOED = {"annotations", "parsed", "refusal", "cache_control", "provider_specific_fields"}
_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def write_message(message: Message | Json) -> pb.ChatMessage:
    given = {
        key: value for key, value in _object("a message", message).items() if value is not None
    }
    if "reasoning" in given:  # vLLM's newer name for it.
        given.setdefault("reasoning_content", given.pop("reasoning"))
    if unknown := given.keys() - Message.__annotations__.keys() - _ECHOED:
        raise ValueError(f"{min(unknown)[:100]!r} is not supported in a message")
    content = given.get("content", "")
    if not isinstance(content, str):
        content = "\n".join(map(_text_of, _list("content", content)))
    calls = map(_write_call, _list("tool_calls", given.get("tool_calls", ())))
    texts = {k: _text(given, k) for k in ("role", "name", "tool_call_id", "reasoning_content")}
    return pb.ChatMessage(content=content, tool_calls=calls, **texts)


def write_tools(tools: Sequence[Json]) -> list[pb.Tool]:
    functions = [_function("a tool", tool) for tool in _list("tools", tools)]
    return [
        pb.Tool(
            name=_text(function, "name"),
            description=_text(function, "description"),
            parameters=json_text(function.get("parameters")),
            strict=function.get("strict") or False,
        )
        for function in functions
    ]


def write_tool_choice(choice: str | Json) -> pb.ToolChoice:
    if not isinstance(choice, str):
        return pb.ToolChoice(name=_text(_function("tool_choice", choice), "name"))
    if choice not in _MODES:
        raise ValueError(
            'expected "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        )
    return pb.ToolChoice(mode=_MODES[choice])


def json_text(value: str | Json | None) -> str:
    """Text is taken to be JSON already."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _write_call(call: Any) -> pb.ToolCall:
    function = _function("a tool call", call)
    arguments = json_text(function.get("arguments"))
    return pb.ToolCall(id=_text(call, "id"), name=_text(function, "name"), arguments=arguments)


def _text_of(part: Any) -> str:
    if (kind := _object("a part of content", part).get("type")) != "text":
        raise ValueError(f"content of the type {kind!r:.100} is not supported, only text")
    if "text" not in part:
        raise ValueError("a part of content has no text")
    return _text(part, "text")


def _function(what: str, value: Any) -> Json:
    if (kind := _object(what, value).get("type") or "function") != "function":
        raise ValueError(f"{what} of the type {kind!r:.100} is not supported, only function")
    return _object(f"the function of {what}", value.get("function"))


def _object(what: str, value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be an object, not {type(value).__name__}")
    return value


def _list(what: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{what} must be a list, not {type(value).__name__}")
    return value


def _text(owner: Json, key: str) -> str:
    value = owner.get(key)
    if not isinstance(value, str | None):
        raise TypeError(f"{key} must be text, not {type(value).__name__}")
    return value or ""

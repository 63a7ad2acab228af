"""Rewrites a chat with tools for a template that could not render it as it is."""

import json
from collections import deque
from collections.abc import Sequence
from typing import Any

from orchestrator.gateway.tools.formats import CallFormat

Message = dict[str, Any]


def spell_out(messages: Sequence[Message], tools: Sequence[Any], form: CallFormat) -> list[Message]:
    """Puts tools, calls and results into plain messages."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        if calls := message.get("tool_calls"):
            written = (
                _call(form, c["function"]["name"], c["function"]["arguments"]) for c in calls
            )
            parts = message["content"], form.separator.join(written)
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
        elif message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if follows_result:  # Many templates insist that the turns alternate.
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        else:
            plain.append(message)
        follows_result = message["role"] == "tool"
    if not tools:
        return plain

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _call(form, "the function's name", {"a parameter": "its value"})
    advice = f"These functions are at your disposal:\n{listed}\n\nTo call one, write:\n{example}"
    if plain[0]["role"] == "system":
        advice = f"{plain.pop(0)['content']}\n\n{advice}"
    return [{"role": "system", "content": advice}, *plain]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Gives each of several calls a turn of its own, followed by its result."""
    turns: list[Message] = []
    later: deque[Message] = deque()
    for message in messages:
        if message["role"] != "tool":
            turns += later
            later.clear()
        elif later and turns[-1]["role"] == "tool":
            turns.append(later.popleft())
        first, *others = message.get("tool_calls") or [None]
        turns.append(message | {"tool_calls": [first]} if others else message)
        later += (message | {"content": "", "tool_calls": [call]} for call in others)
    return [*turns, *later]


def _call(form: CallFormat, name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
    return "\n".join(filter(None, (form.opening, call, form.closing)))

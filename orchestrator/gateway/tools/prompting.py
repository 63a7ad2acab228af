"""Puts tools, calls and results into plain messages, for a chat template that knows of none."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.gateway.tools.formats import CallFormat

Message = dict[str, Any]


def spell_out(messages: Sequence[Message], tools: Sequence[Any], form: CallFormat) -> list[Message]:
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


def _call(form: CallFormat, name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
    return "\n".join(filter(None, (form.opening, call, form.closing)))

"""Rewrites a chat with tools for a template that could not render it as it is."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from orchestrator.text.chat_messages import Message, text_of
from orchestrator.text.tools.formats import CallFormat


def spell_out(messages: Sequence[Message], tools: Sequence[Any], form: CallFormat) -> list[Message]:
    """Puts tools, calls and results into plain messages."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # In one turn, since many templates insist that the turns alternate.
            results = (f"<tool_response>\n{text_of(each)}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_as_text(message, form) for message in run)
    if not tools:
        return plain

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _call(form, "the function's name", {"a parameter": "its value"})
    advice = f"These functions are at your disposal:\n{listed}\n\nTo call one, write:\n{example}"
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{text_of(plain[0])}\n\n{advice}"}, *plain[1:]]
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


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    plain = dict(message)
    functions = (call["function"] for call in plain.pop("tool_calls"))
    calls = form.separator.join(_call(form, each["name"], each["arguments"]) for each in functions)
    return plain | {"content": "\n".join(filter(None, (text_of(message), calls)))}


def _call(form: CallFormat, name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
    return "\n".join(filter(None, (form.opening, call, form.closing)))

"""The ways in which models write a call, and how a chat with calls is written for a template.

In each format, a call is a JSON object with a name and arguments.
"""

import json
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from orchestrator.text.chat_messages import Message, text_of


@dataclass(frozen=True)
class CallFormat:
    opening: str  # Without one, calls can only begin the output.
    closing: str
    separator: str  # Between two calls.
    arguments_key: str


HERMES = CallFormat("<tool_call>", "</tool_call>", "\n", "arguments")
LLAMA3 = CallFormat("", "", "; ", "parameters")
FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3}  # By vLLM's names.

THINK, END_THINK = "<think>", "</think>"
# At the start of a turn, with no tag after it. Text after it is from a message that is continued.
_OPEN_THOUGHT = re.compile(rf"{THINK}\s*\Z|[>\]\n]{THINK}[^<\[]*\Z")


def opens_thought(prompt_tail: str) -> bool:
    """Whether a prompt that ends in this text has begun a thought for the model to go on with."""
    return bool(_OPEN_THOUGHT.search(prompt_tail))


def knows_tools(template: str) -> bool:
    """Whether a chat template reads the variable, as opposed to just having the word in it."""
    return bool(re.search(r"\{[%{](?:(?![%}]\}).)*?\btools\b", template, re.DOTALL))


def detect_format(template: str) -> CallFormat | None:
    if not knows_tools(template):
        return HERMES  # We describe the tools ourselves, and ask for this.
    if HERMES.opening in template:
        # Some models put XML, not JSON, between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA3 if "<|start_header_id|>" in template else None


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

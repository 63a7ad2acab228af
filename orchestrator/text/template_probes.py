"""Finds out what a chat template does with its input, by rendering marks in place of the text.

A mark is a number, so it survives what templates do to text on purpose: trimming, escaping,
changing case, and cutting off old reasoning. A mark that the prompt lacks shows a real loss.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from orchestrator.text.chat_messages import Message, text_of, text_part

_INDEX_DIGITS = 6
_FIRST, _SECOND, _UNREAD = "7310582946", "7310582957", "7310582968"
_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine letters and digits.


class ContentForm(Enum):
    """The content that a template takes from one role."""

    TEXT = auto()
    PARTS = auto()
    FIRST_PART = auto()  # It wants a list, and reads only the first item.
    AS_SENT = auto()


@dataclass(frozen=True)
class Item:
    """Something in a request that the prompt must have."""

    description: str
    of_tools: bool  # A tool, a call or a result.


class MarkedChat:
    """A copy of a chat and its tools, with a mark for each text, call and tool.

    The text beside a message's calls has none: the call formats of Llama and Mistral have no place
    for it, so such a message counts as kept when its calls are.
    """

    def __init__(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], keep_text: bool
    ) -> None:
        self._prefix = str(10**8 + secrets.randbelow(9 * 10**8))
        self._keep_text = keep_text
        self._items: list[Item] = []
        self.messages = [self._mark_message(n, message) for n, message in enumerate(messages)]
        self.tools = [
            self._rename(tool, Item(f"the tool {tool['function']['name']}", of_tools=True))
            for tool in tools
        ]

    def lost_from(self, prompt: str) -> list[Item]:
        marks = re.finditer(rf"{self._prefix}(\d{{{_INDEX_DIGITS}}})", prompt)
        found = {int(mark[1]) for mark in marks}
        return [item for index, item in enumerate(self._items) if index not in found]

    def _mark_message(self, number: int, message: Message) -> Message:
        role, content = message["role"], message["content"]
        where = f"messages[{number}], whose role is {role[:40]!r}"
        if calls := message.get("tool_calls"):
            item = Item(f"a tool call of {where}", of_tools=True)
            return message | {"tool_calls": [self._rename(call, item) for call in calls]}
        item = Item(where, of_tools=role == "tool")
        if isinstance(content, str):
            return message | {"content": self._mark_text(content, item)}
        parts = [part | {"text": self._mark_text(part["text"], item)} for part in content]
        return message | {"content": parts}

    def _mark_text(self, text: str, item: Item) -> str:
        if not text or text.isspace():
            return text
        mark = self._new_mark(item)
        return f"{mark}{text}{mark}" if self._keep_text else mark

    def _rename(self, call_or_tool: dict[str, Any], item: Item) -> dict[str, Any]:
        function = call_or_tool["function"]
        return call_or_tool | {"function": function | {"name": f"f{self._new_mark(item)}"}}

    def _new_mark(self, item: Item) -> str:
        self._items.append(item)
        return f"{self._prefix}{len(self._items) - 1:0{_INDEX_DIGITS}}"


def fit_content(message: Message, forms: Mapping[str, ContentForm]) -> Message:
    """The message with its content in the form that the template takes from its role."""
    role, content = message["role"], message["content"]
    form = forms.get("system" if role == "developer" else role, forms["user"])
    if form is ContentForm.AS_SENT and content:
        return message
    if form in (ContentForm.TEXT, ContentForm.AS_SENT):
        return message | {"content": text_of(message)}
    if isinstance(content, list) and (form is ContentForm.PARTS or len(content) == 1):
        return message
    return message | {"content": [text_part(text_of(message))]}


def find_content_forms(render: Callable[[list[Message]], str]) -> dict[str, ContentForm]:
    """Tries each role with text and with parts. `render` gives "" for a chat that is refused.

    A role that shows no text either way is left out, and is treated as the user's.
    """
    forms = {"user": _try_role(render, [], "user", []) or ContentForm.AS_SENT}
    user = fit_content({"role": "user", "content": "Hello"}, forms)
    if form := _try_role(render, [], "system", [user]):
        forms["system"] = form
    if form := _try_role(render, [user], "assistant", [user]):
        forms["assistant"] = form
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
    asking = fit_content({"role": "assistant", "content": "", "tool_calls": [call]}, forms)
    if form := _try_role(render, [user, asking], "tool", []):
        forms["tool"] = form
    return forms


def _try_role(
    render: Callable[[list[Message]], str], before: list[Message], role: str, after: list[Message]
) -> ContentForm | None:
    def shows(content: Any, *marks: str) -> bool:
        message = {"role": role, "content": content}
        if role == "tool":
            message |= {"tool_call_id": _CALL_ID, "name": "f"}
        prompt = render([*before, message, *after])
        # A template that expects text prints a list whole, with a key that no template reads.
        return all(mark in prompt for mark in marks) and _UNREAD not in prompt

    first, second = (text_part(mark) | {"unread": _UNREAD} for mark in (_FIRST, _SECOND))
    takes_text = shows(_FIRST, _FIRST)
    if shows([first, second], _FIRST, _SECOND):
        return ContentForm.AS_SENT if takes_text else ContentForm.PARTS
    if takes_text:
        return ContentForm.TEXT
    return ContentForm.FIRST_PART if shows([first], _FIRST) else None

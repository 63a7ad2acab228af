"""Renders a chat as text, with the model's template in Jinja's sandbox."""

import inspect
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.gateway import limits
from orchestrator.gateway.json_objects import read_object
from orchestrator.gateway.refusals import invalid, unsupported
from orchestrator.gateway.tools.formats import FORMATS, HERMES, LLAMA3, detect_format, knows_tools
from orchestrator.gateway.tools.prompting import Message, one_call_a_turn, spell_out
from orchestrator.gateway.tools.toolbox import Tool
from orchestrator.settings import UsageError
from sliceway.v1 import inference_pb2 as pb


class ChatTemplate:
    """Threads may share it."""

    def __init__(self, pretrained: Any, parser: str = "auto") -> None:
        self._pretrained = pretrained
        source: Any = pretrained.chat_template
        if isinstance(source, dict):  # Several, by name.
            source = source.get("tool_use", source.get("default"))
        self._source: str = source or ""
        self._knows_tools = knows_tools(self._source)
        self.call_format = FORMATS.get(parser) or detect_format(self._source)
        # As variables, these would change how it is rendered, or bring another template.
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages"} - {"documents"}

    def render(self, chat: pb.Chat, tools: Sequence[Tool] = ()) -> str:
        if not self._source:
            raise unsupported(
                "this model has no chat template, in tokenizer_config.json or chat_template.jinja; "
                "send text instead of messages, or start the server with --chat-template"
            )
        if not chat.messages:
            raise invalid("the chat is empty; give at least one message")
        limits.check("the number of messages", len(chat.messages), limits.CHAT_MESSAGES)
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message and add_generation_prompt cannot both be true")
        begin_turn = not (chat.continue_final_message or chat.HasField("add_generation_prompt"))

        messages = [self._message(message) for message in chat.messages]
        described = [tool.for_template() for tool in tools]
        if not self._knows_tools:
            messages, described = spell_out(messages, described, self.call_format or HERMES), []
        elif self.call_format is LLAMA3:
            messages = one_call_a_turn(messages)  # Its templates refuse more.
        variables = self._variables(chat.template_kwargs)
        try:
            with _deadline(limits.TEMPLATE_SECONDS):
                text: str = self._pretrained.apply_chat_template(
                    messages,
                    tools=described or None,
                    tokenize=False,
                    add_generation_prompt=begin_turn or chat.add_generation_prompt,
                    continue_final_message=chat.continue_final_message,
                    **variables,
                )
            text.encode()  # Escapes in a call's arguments may have left half a character.
        except Exception as error:  # A template is a program, and may raise anything.
            raise invalid(f"the chat template refused the messages: {error!s:.500}") from error
        return text

    def _variables(self, given: str) -> dict[str, Any]:
        variables = read_object("chat_template_kwargs", given or "{}", limits.TEMPLATE_KWARGS_BYTES)
        if taken := sorted(self._reserved & variables.keys()):
            raise invalid(f"chat_template_kwargs may not set {', '.join(taken)}")
        return variables

    def _message(self, given: pb.ChatMessage) -> Message:
        if not given.role:
            raise invalid("every message needs a role, such as user or assistant")
        message: Message = {"role": given.role, "content": given.content}
        if given.role == "developer" and "developer" not in self._source:
            message["role"] = "system"
        for field in ("name", "tool_call_id", "reasoning_content"):
            if value := getattr(given, field):
                message[field] = value
        if given.tool_calls:
            message["tool_calls"] = [_call(call) for call in given.tool_calls]
        return message


def _call(call: pb.ToolCall) -> dict[str, Any]:
    """Templates want the arguments as an object. Those that a model botched go back as text."""
    arguments = call.arguments or "{}"
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Interrupts this thread at a function call. The sandbox allows no long loop without one."""
    end, before = time.monotonic() + seconds, sys.gettrace()

    def on_call(*_: object) -> None:
        if time.monotonic() > end:
            raise TimeoutError(f"it ran for over {seconds} s, which is the limit")

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def read_template(path: str) -> str:
    try:
        template = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read --chat-template {path}: {error}") from None
    if "messages" not in template:
        raise UsageError(f"--chat-template {path} is no chat template: it never uses `messages`")
    return template

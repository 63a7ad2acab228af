"""Tool calls: how models write them, a request's tools, and how calls are read back."""

import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from orchestrator import limits
from orchestrator.limits import unsupported
from orchestrator.text.chat_messages import Message, ValueCounter, read_extra, read_object, text_of
from sliceway.errors import invalid
from sliceway.v1 import inference_pb2 as pb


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


_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any] | None
    strict: bool
    extra: dict[str, Any] = field(default_factory=dict)  # As in the protocol.

    def for_template(self) -> dict[str, Any]:
        """The tool in OpenAI's shape, with the keys that the client gave, in their order."""
        function = self.extra.get("function", {}) | {"name": self.name}
        if self.description:
            function["description"] = self.description
        if self.parameters is None:
            function.pop("parameters", None)
        else:
            function["parameters"] = self.parameters
        if self.strict:
            function["strict"] = True
        kind = {} if "type" in self.extra else {"type": "function"}
        return kind | self.extra | {"function": function}


@dataclass(frozen=True)
class Toolbox:
    format: CallFormat
    described: Sequence[Tool]  # To the model.
    callable: Sequence[Tool]
    required: bool
    parallel: bool
    thinking: bool = False  # The prompt ends within a thought, so the output begins in one.

    @property
    def is_free(self) -> bool:
        """Whether the model may write anything, so that the tools alone need no grammar."""
        return self.parallel and not self.required and not any(t.strict for t in self.callable)

    def loosened(self) -> "Toolbox":
        """A copy in which the tools that are not strict take any arguments."""
        tools = [tool if tool.strict else replace(tool, parameters={}) for tool in self.callable]
        return replace(self, callable=tools)


def read_tools(given: Sequence[pb.Tool]) -> list[Tool]:
    limits.check("the number of tools", len(given), limits.TOOLS)
    size = sum(tool.ByteSize() for tool in given)
    limits.check("the size in bytes of all tools", size, limits.TOOLS_BYTES)
    tools: dict[str, Tool] = {}
    values = ValueCounter("the tools")
    for tool in given:
        if not _NAME.fullmatch(tool.name):
            raise invalid(
                f"a tool's name must be 1 to 128 letters, digits or _.:/-, not {tool.name[:200]!r}"
            )
        if tool.name in tools:
            raise invalid(f"two tools have the name {tool.name}")
        values.add_json(tool.parameters)
        what = f"the parameters of {tool.name}"
        schema = read_object(what, tool.parameters) if tool.parameters else None
        extra = read_extra(f"the tool {tool.name}", tool.extra, values)
        tools[tool.name] = Tool(tool.name, tool.description, schema, tool.strict, extra)
    return list(tools.values())


def open_toolbox(options: pb.GenerationOptions, form: CallFormat | None) -> Toolbox | None:
    """The request's checked tools, or None if its output can have no calls."""
    tools = read_tools(options.tools)
    choice = options.tool_choice
    if choice.mode not in pb.ToolMode.values():
        raise invalid(f"tool_choice has the unknown mode {choice.mode}")
    named = choice.HasField("name")
    required = named or choice.mode == pb.TOOL_MODE_REQUIRED
    chosen = [tool for tool in tools if not named or tool.name == choice.name]
    if required and not chosen:
        wanted = f"the tool {choice.name[:200]!r}" if named else "a tool"
        raise invalid(f"tool_choice asks for {wanted}, but tools has none such")
    if not chosen or choice.mode == pb.TOOL_MODE_NONE:
        return None
    if form is None:
        raise unsupported(
            "this model's chat template asks for tool calls in neither the Hermes nor the Llama 3 "
            "format; if it does write one of them, start the server with --tool-call-parser"
        )
    parallel = options.parallel_tool_calls or not options.HasField("parallel_tool_calls")
    return Toolbox(form, tools, chosen, required, parallel and not named)


_MOST_HELD = 256  # Characters of whitespace that may yet turn out to lead up to a call.
_CALL_KEYS = {"name", "type", "arguments", "parameters"}
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass
class _Nesting:
    """Follows the brackets of JSON text."""

    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def feed(self, char: str) -> None:
        if self.escaped:
            self.escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = char == "\\"
        else:
            self.depth += (char in "{[") - (char in "}]")


class CallParser:
    """Splits output into text and calls, a character at a time, so chunking changes nothing.

    A call that begins with its name streams its arguments. Any other comes whole. What turns out
    not to be a call to a known tool stays in the text; so does one that the model only thinks of.
    Whitespace around calls is dropped. `thinking` says that the prompt has opened a thought.
    """

    def __init__(self, form: CallFormat, names: Collection[str], thinking: bool = False) -> None:
        self._form = form
        self._names = names
        self._state: Callable[[str], None] = self._before_object
        if form.opening or thinking:
            self._state = self._in_text
        self._held = ""
        self._object: list[str] = []  # Held too, until it is known to be a call.
        self._nesting = _Nesting()
        self._head_tried = False
        self._text: list[str] = []
        self._parts: list[tuple[pb.ToolCall, list[str]]] = []
        self._recent = ""  # Enough of the text to see a thought's tag.
        self._thinking = thinking
        self._num_said = 0  # Characters of text outside thoughts, whitespace aside.
        self._num_calls = 0
        self.has_called = False  # There are calls, and the last was not cut short.

    def push(self, text: str, last: bool = False) -> tuple[str, list[pb.ToolCall]]:
        """The text and the parts of calls that are now certain."""
        for char in text:
            self._state(char)
        if last:
            trailing = self._num_calls and not self._object and not self._held.strip("; \t\r\n")
            if trailing or self._state == self._after_call:
                self._held = ""
            self._release()
        for part, arguments in self._parts:
            part.arguments = "".join(arguments)
        found = "".join(self._text), [part for part, _ in self._parts]
        self._text = []
        self._parts = []
        return found

    def _in_text(self, char: str) -> None:
        self._recent = (self._recent + char)[-len(END_THINK) :]
        if self._thinking:
            self._in_thought(char)
            return
        self._num_said += not char.isspace()
        if self._recent.endswith(THINK):
            self._thinking = True
            self._num_said -= len(THINK)
        if self._thinking or not (opening := self._form.opening):
            self._text.append(self._held + char)
            self._held = ""
            return
        self._held += char
        while len(self._held) > _MOST_HELD or not opening.startswith(self._held.lstrip()):
            self._text.append(self._held[0])
            self._held = self._held[1:]
        if self._held.endswith(opening):
            self._state = self._before_object

    def _in_thought(self, char: str) -> None:
        self._text.append(char)
        if self._recent == END_THINK:
            self._thinking = False
            if not self._form.opening and not self._num_said:  # The answer begins here.
                self._state = self._before_object

    def _before_object(self, char: str) -> None:
        if char == "{":
            self._nesting = _Nesting()
            self._head_tried = False
            self._state = self._in_object
            self._in_object(char)
        elif char.isspace() or (self._num_calls and char in self._form.separator):
            self._held += char
        else:
            self._release()
            self._in_text(char)

    def _in_object(self, char: str) -> None:
        self._object.append(char)
        self._nesting.feed(char)
        if self._nesting.depth == 2 and not self._head_tried:
            self._head_tried = True
            head = _HEAD.fullmatch("".join(self._object))
            if head and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._state = self._in_arguments
                self.has_called = False
        elif self._nesting.depth == 0:
            if call := self._whole_call():
                self._begin_call(*call)
                self._state = self._after_call
                self.has_called = True
            else:
                self._release()

    def _in_arguments(self, char: str) -> None:
        if not self._parts:
            self._parts.append((pb.ToolCall(index=self._num_calls - 1), []))
        self._parts[-1][1].append(char)
        self._nesting.feed(char)
        if self._nesting.depth == 1:
            self._state = self._after_arguments
            self.has_called = True

    def _after_arguments(self, char: str) -> None:
        if char == "<" and not self._nesting.in_string:  # The model left out the last brace.
            self._state = self._after_call
            self._after_call(char)
            return
        self._nesting.feed(char)
        if self._nesting.depth == 0:
            self._state = self._after_call

    def _after_call(self, char: str) -> None:
        self._held += char
        if not self._form.closing.startswith(rest := self._held.lstrip()):
            held, self._held = self._held, ""
            self._state = self._in_text if self._form.opening else self._before_object
            for each in held:
                self._state(each)
        elif rest and rest == self._form.closing:
            self._held = ""
            self._state = self._in_text

    def _whole_call(self) -> tuple[str, str] | None:
        try:
            call = json.loads("".join(self._object))
            arguments = call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            # A plain answer in JSON may have a name too.
            marked = self._form.opening or call.keys() <= _CALL_KEYS
            if marked and call.get("name") in self._names and isinstance(arguments, dict):
                return call["name"], json.dumps(arguments, allow_nan=False)
        except (ValueError, TypeError, RecursionError):
            pass
        return None

    def _begin_call(self, name: str, arguments: str) -> None:
        call = pb.ToolCall(index=self._num_calls, id=f"call_{secrets.token_hex(12)}", name=name)
        self._parts.append((call, [arguments]))
        self._num_calls += 1
        self._held = ""
        self._object = []

    def _release(self) -> None:
        self._text += (self._held, *self._object)
        self._num_said += len(self._object)
        self._held = ""
        self._object = []
        self._state = self._in_text

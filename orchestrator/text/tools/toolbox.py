"""The tools of one request, checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator import limits
from orchestrator.limits import invalid, unsupported
from orchestrator.text.chat_messages import ValueCounter, read_extra
from orchestrator.text.json_objects import read_object
from orchestrator.text.tools.formats import CallFormat
from sliceway.v1 import inference_pb2 as pb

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

"""Writes what a request allows as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from orchestrator.gateway import limits
from orchestrator.gateway.json_objects import read_object
from orchestrator.gateway.refusals import invalid
from orchestrator.gateway.tools.toolbox import Tool, Toolbox
from sliceway.v1 import inference_pb2 as pb

# JSON on one line. Given free rein with whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def write_grammar(
    options: pb.GenerationOptions, toolbox: Toolbox | None, markers: Mapping[str, int]
) -> str | None:
    """None if any output will do. `markers` are the tokens that no text in a grammar matches."""
    answer = _answer(options)
    if toolbox is None:
        return answer and f"start: {answer}"
    if toolbox.is_free and answer is None:
        return None

    form = toolbox.format

    def tag(text: str) -> str:
        return f"<[{markers[text]}]>" if text in markers else _literal(text)

    calls = " | ".join(f"call_{n}" for n in range(len(toolbox.callable)))
    again = "*" if toolbox.parallel else ""
    rules = [f"arguments_{n}: {_arguments(tool)}" for n, tool in enumerate(toolbox.callable)]
    for n, tool in enumerate(toolbox.callable):
        # In the pieces that JSON has, or the lexer would commit to a call at an answer's first key.
        name, value, key = (
            _literal(f'"{text}"') for text in ("name", tool.name, form.arguments_key)
        )
        rules.append(f'call_{n}: "{{" {name} /: ?/ {value} /, ?/ {key} /: ?/ arguments_{n} "}}"')
    if form.opening:
        rules.append(f'opened: "\\n" ({calls}) "\\n" {tag(form.closing)}')
        rules.append(f"call: {tag(form.opening)} opened")
    else:
        rules.append(f"call: {calls}")
    rules.append(f"more: ({_literal(form.separator)} call){again}" if again else 'more: ""')

    if toolbox.required:
        rules.append("start: call more")
    elif answer is not None:
        rules += ["start: call more | answer", f"answer: {answer}"]
    else:
        rules += _text_or_calls(form.opening, form.closing, markers)
    return "\n".join(rules)


def _text_or_calls(opening: str, closing: str, markers: Mapping[str, int]) -> list[str]:
    if not opening:
        return ["start: call more | TEXT", r"TEXT: /\s*[^{\s](?s:.*)/"]
    # Such as <think>.
    others = [f"<[{token}]>" for text, token in markers.items() if text not in (opening, closing)]
    rules = [
        f"TEXT: /(?s:.+)/ & ~/(?s:.*){_escape(opening)}(?s:.*)/",
        f"text: ({' | '.join(['TEXT', *others])})*",
    ]
    if opening in markers:
        return ["start: text (call more)?", *rules]
    lead = f"lead[lazy]: /(?s:.*){_escape(opening)}/"
    after_marker = f"(text ({' | '.join(others)}))?" if others else ""
    return [f"start: text | {after_marker} lead opened more", lead, *rules]


def _answer(options: pb.GenerationOptions) -> str | None:
    match options.WhichOneof("structure"):
        case "json_schema":
            return _json(read_object("the JSON schema", options.json_schema), exact=True)
        case "regex":
            size = len(options.regex.encode())
            limits.check("the size in bytes of the regex", size, limits.SCHEMA_BYTES)
            if (size - len(options.regex.rstrip("\\").encode())) % 2:
                raise invalid("the regex ends with a lone backslash")
            return f"/{regex_to_lark(options.regex, 'dw') or '(?:)'}/"
        case "choice":
            size = options.choice.ByteSize()
            limits.check("the size in bytes of the choices", size, limits.SCHEMA_BYTES)
            if not options.choice.texts:
                raise invalid("choice is empty; give at least one text")
            return f"/(?:{'|'.join(map(_escape, options.choice.texts))})/"
    return None


def _arguments(tool: Tool) -> str:
    schema = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
    # Beside a reference, the type would make a recursive schema too hard for llguidance.
    return _json(schema if "$ref" in schema else schema | {"type": "object"}, tool.strict)


def _json(schema: dict[str, Any], exact: bool) -> str:
    """Unless it has to be exact, keywords that llguidance cannot enforce are passed over."""
    how = _LAYOUT | {"lenient": not exact, "coerce_one_of": not exact}
    return "%json " + json.dumps(schema | {"x-guidance": how})


def _literal(text: str) -> str:
    return json.dumps(text)


def _escape(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)

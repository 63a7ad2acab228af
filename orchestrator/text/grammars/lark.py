"""Writes what a request allows as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from orchestrator.text.chat_messages import read_object
from orchestrator.text.grammars.enforcing import SchemaError, enforce, loosen
from orchestrator.text.tools import END_THINK, THINK, CallFormat, Tool, Toolbox
from sliceway.errors import invalid
from sliceway.v1 import inference_pb2 as pb

# JSON on one line. Given free rein with whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def write_grammar(
    options: pb.GenerationOptions, toolbox: Toolbox | None, markers: Mapping[str, int]
) -> str:
    """The grammar of a constrained request. `markers` are the tokens that no text matches."""
    answer = _answer(options)
    if toolbox is None:
        return f"start: {answer}"
    form = toolbox.format

    def tag(text: str) -> str:
        return f"<[{markers[text]}]>" if text in markers else json.dumps(text)

    any_call = " | ".join(f"call_{n}" for n in range(len(toolbox.callable)))
    rules = [f"arguments_{n}: {_arguments(tool)}" for n, tool in enumerate(toolbox.callable)]
    for n, tool in enumerate(toolbox.callable):
        # In the pieces that JSON has, or the lexer would commit to a call at an answer's first key.
        name, value, key = (
            json.dumps(f'"{text}"') for text in ("name", tool.name, form.arguments_key)
        )
        rules.append(f'call_{n}: "{{" {name} /: ?/ {value} /, ?/ {key} /: ?/ arguments_{n} "}}"')
    if form.opening:
        rules.append(f'opened: "\\n" ({any_call}) "\\n" {tag(form.closing)}')
        rules.append(f"call: {tag(form.opening)} opened")
    else:
        rules.append(f"call: {any_call}")
    rules.append(f"more: ({json.dumps(form.separator)} call)*" if toolbox.parallel else 'more: ""')

    # A call within a thought is only text. Where the first token is held, so is the thought's end.
    calls = f"{tag(END_THINK)} /\\n{{1,2}}/ call more" if toolbox.thinking else "call more"
    if toolbox.required:
        rules.append(f"start: {calls}")
    elif answer is not None:
        rules += [f"start: {calls} | answer", f"answer: {answer}"]
    else:
        rules += _text_or_calls(form, toolbox.thinking, markers)
    return "\n".join(rules)


def _text_or_calls(form: CallFormat, thinking: bool, markers: Mapping[str, int]) -> list[str]:
    """Free text and thoughts, then perhaps calls. It sees the tags exactly where the parser does.

    A tag may be a token of its own, or be spelt out. A lazy rule ends as soon as it matches, which
    cuts off the `TEXT` that would otherwise run on through a spelt tag.
    """

    def through(name: str, tag: str, before: str, spelt_before: str) -> list[str]:
        as_token = f" | {before}? <[{markers[tag]}]>" if tag in markers else ""
        return [
            f"{name}: spelt_{name}{as_token}",
            f"spelt_{name}[lazy]: /{spelt_before}{_escape(tag)}/",
        ]

    def up_to_last_marker(name: str, *without: str) -> str:
        tokens = " | ".join(
            f"<[{token}]>" for text, token in markers.items() if text not in without
        )
        return f"{name}: (TEXT? ({tokens}))*" if tokens else f'{name}: ""'

    rules = [
        "TEXT: /(?s:.+)/",
        up_to_last_marker("musing", END_THINK),
        *through("end_think", END_THINK, "TEXT", "(?s:.*)"),
        "thought: musing (TEXT? | end_think outside)",
        f"start: {'thought' if thinking else 'outside'}",
    ]
    if not form.opening:
        return [
            *rules,
            r"SPACE: /\s+/",
            r"NO_CALL: /\s*[^{\s](?s:.*)/",
            *through("think", THINK, "SPACE", r"\s*"),
            "outside: think thought | SPACE? (call more)? | NO_CALL",
        ]
    return [
        *rules,
        up_to_last_marker("saying", THINK, form.opening, form.closing),
        *through("think", THINK, "TEXT", "(?s:.*)"),
        *through("opening", form.opening, "TEXT", "(?s:.*)"),
        "outside: saying (TEXT? | think thought | opening opened more)",
    ]


def _answer(options: pb.GenerationOptions) -> str | None:
    match options.WhichOneof("structure"):
        case "json_schema" | "strict_json_schema" as kind:
            schema = read_object("the JSON schema", getattr(options, kind))
            try:
                return _json(enforce(schema, closed=kind == "strict_json_schema"))
            except SchemaError as error:
                raise invalid(f"the JSON schema cannot be enforced: {error}") from None
        case "regex":
            if (len(options.regex) - len(options.regex.rstrip("\\"))) % 2:
                raise invalid("the regex ends with a lone backslash")
            return f"/{regex_to_lark(options.regex, 'dw') or '(?:)'}/"
        case "choice":
            if not options.choice.texts:
                raise invalid("choice is empty; give at least one text")
            return f"/(?:{'|'.join(map(_escape, options.choice.texts))})/"
    return None


def _arguments(tool: Tool) -> str:
    schema = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
    if not tool.strict:
        return _json(loosen(schema))
    try:
        return _json(enforce(schema, closed=True, as_object=True))
    except SchemaError as error:
        raise invalid(
            f"the parameters of {tool.name} cannot be enforced: {error}, or set strict to false"
        ) from None


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def _escape(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)

"""The parameters that completions and chat completions share."""

from typing import Any, Literal, cast

import msgspec

from orchestrator import limits
from orchestrator.gateway.http.body import Body
from orchestrator.gateway.http.errors import BadRequest
from sliceway import Options

# Those that the SDK has under the same name.
_OPTIONS: dict[str, Any] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "seed": int,
    "stop": str | list[str],
    "stop_token_ids": list[int],
    "ignore_eos": bool,
    "min_tokens": int,
    "logit_bias": dict[int, float],
    "priority": int,
    "cache_salt": str,
    "skip_special_tokens": bool,
}
_ANY_OBJECT = {"type": "object"}


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # Padding, which changes no result.


class _NamedSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A schema is always enforced. This also closes its objects.


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None


class Delivery:
    """What is asked of the reply, as opposed to the model."""

    def __init__(self, body: Body) -> None:
        self.n: int = body.take("n", int, 1)
        if self.n < 1:
            raise BadRequest(f"n must be at least 1, not {self.n}", "n")
        limits.check("n", self.n, limits.SAMPLES)
        if body.take("best_of", int, self.n) != self.n:
            raise BadRequest("best_of is not supported, unless it equals n", "best_of")
        self.usage: _StreamOptions = body.take("stream_options", _StreamOptions, _StreamOptions())
        self.model: str | None = body.take("model", str)
        self.stream: bool = body.take("stream", bool, False)
        self.token_ids: bool = body.take("return_token_ids", bool, False)


def read_options(body: Body) -> Options:
    options = {name: body.take(name, kind) for name, kind in _OPTIONS.items()}
    # OpenAI takes these two, for the likeliest token and for no stop string.
    if options["top_p"] == 0:
        options |= {"top_p": None, "top_k": 1}
    options["stop"] = options["stop"] or None
    return cast(Options, options | _read_structure(body))


def _read_structure(body: Body) -> dict[str, Any]:
    """The structured output, asked for in OpenAI's way, or in vLLM's new or old one."""
    form = body.take("response_format", _ResponseFormat, _ResponseFormat("text"))
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise BadRequest("the type json_schema and a json_schema go together", "response_format")
    outputs = body.take("structured_outputs", _StructuredOutputs, _StructuredOutputs())
    named = form.json_schema
    ways = [
        ("strict_json_schema" if named and named.strict else "json_schema", named and named.schema),
        ("json_schema", _ANY_OBJECT if form.type == "json_object" else None),
        ("json_schema", _ANY_OBJECT if outputs.json_object else None),
        ("json_schema", outputs.json),
        ("regex", outputs.regex),
        ("choice", outputs.choice),
        ("json_schema", body.take("guided_json", dict[str, Any] | str)),
        ("regex", body.take("guided_regex", str)),
        ("choice", body.take("guided_choice", list[str])),
    ]
    given = [(name, value) for name, value in ways if value is not None]
    if len(given) > 1:
        raise BadRequest("give only one schema, regex or choice", "response_format")
    return dict(given)

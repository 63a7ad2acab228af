"""Structured output and tool calls, on both ports. `jsonschema` and `re` are the judges."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from sliceway import Client, SlicewayError
from tests.support.checkpoints import SMOLLM
from tests.support.clients import concurrently
from tests.support.relay import Relay
from tests.support.schemas import ARGUMENTS, SCHEMAS, TOOLS

ASK = [{"role": "user", "content": "Give me an example in JSON."}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]


def test_200_samples_of_20_schemas_are_valid(api):
    def sample(schema):
        form = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
        job = {"messages": ASK, "n": 10, "seed": 0, "temperature": 1, "max_tokens": 64}
        return api.chat.completions.create(model=SMOLLM, response_format=form, **job).choices

    whole, distinct = 0, set()
    for schema, choices in zip(SCHEMAS, concurrently(sample, SCHEMAS), strict=True):
        texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        assert texts, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        whole += len(texts)
        distinct.update(texts)
    print(f"{whole} of {10 * len(SCHEMAS)} were whole, and {len(distinct)} distinct")
    assert len(SCHEMAS) == 20
    assert whole >= 180
    assert len(distinct) >= 100


def test_pydantic_models_and_any_object(api):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]
        coastal: bool

    job = {"model": SMOLLM, "messages": ASK, "temperature": 0, "max_tokens": 60}
    parsed = api.chat.completions.parse(response_format=Capital, **job).choices[0].message.parsed
    assert isinstance(parsed, Capital)
    with api.chat.completions.stream(response_format=Capital, **job) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    reply = api.chat.completions.create(response_format={"type": "json_object"}, **job)
    assert reply.choices[0].message.content.startswith("{")


def test_regex_and_choice_on_both_ports(api, client):
    pattern, texts = r"\d{3}/(ja|nein|多分)\.", ["a|b", "a", "", "🦜 (x)\n"]
    for seed in range(4):
        by_regex = client.generate("Code:", regex=pattern, seed=seed, temperature=2)
        chosen = client.generate("Code:", choice=texts, seed=seed, temperature=9)
        assert re.fullmatch(pattern, by_regex.text)
        assert (chosen.text in texts, chosen.finish_reason) == (True, "stop")
    job = {"model": SMOLLM, "prompt": "Code:", "seed": seed, "max_tokens": 30}
    for extra in ({"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}):
        reply = api.completions.create(**job, temperature=2, extra_body=extra)
        assert reply.choices[0].text == by_regex.text
    reply = api.completions.create(**job, temperature=9, extra_body={"guided_choice": texts})
    assert reply.choices[0].text == chosen.text


def test_a_grammar_that_allows_anything_changes_nothing(client):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": 1}
    free, held = (client.generate("Snow is", regex=r, **options) for r in (None, "(?s).*"))
    assert (held.token_ids, held.logprobs) == (free.token_ids, free.logprobs)


def test_what_cannot_be_enforced_is_refused(client):
    for options, message in (
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "file:///etc/hostname"}}, "does not fetch"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"choice": []}, "choice is empty"),
        ({"regex": "a", "choice": ["a"]}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "cannot go with"),
        ({"tool_choice": "required"}, "asks for a tool"),
    ):
        with pytest.raises(SlicewayError, match=f"INVALID_ARGUMENT.*{message}"):
            client.generate("Hi", **options)


def test_a_tool_is_called_and_answered(api, tokenizer):
    named = {"type": "function", "function": {"name": "get_weather"}}
    job = {"model": SMOLLM, "messages": WEATHER, "tools": TOOLS, "temperature": 0}
    (choice,) = api.chat.completions.create(tool_choice=named, **job).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    jsonschema.validate(json.loads(call.function.arguments), ARGUMENTS["get_weather"])

    with api.chat.completions.stream(tool_choice=named, **job) as stream:
        parts = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(parts) > 3
    assert (streamed.function.name, streamed.id[:5]) == ("get_weather", "call_")
    assert streamed.function.arguments == call.function.arguments

    answer = {"role": "tool", "tool_call_id": call.id, "content": "It hails."}
    job |= {"messages": [*WEATHER, choice.message, answer], "max_tokens": 1}
    reply = api.chat.completions.create(**job, extra_body={"return_token_ids": True})
    prompt = tokenizer.decode(reply.choices[0].prompt_token_ids)
    arguments = json.dumps(json.loads(call.function.arguments), ensure_ascii=False)
    assert prompt.index("get_time") < prompt.index(arguments) < prompt.index("It hails.")
    with pytest.raises(openai.BadRequestError, match="asks for the tool 'get_weather'"):
        api.chat.completions.create(**job | {"tools": TOOLS[1:]}, tool_choice=named)


def test_only_a_strict_tool_is_refused_for_its_schema(client):
    address = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^(?!x)"}}}
    tool = {"type": "function", "function": {"name": "mail", "parameters": address}}
    options = {"tools": [tool], "tool_choice": "required", "max_tokens": 40, "temperature": 0}
    assert client.chat(WEATHER, **options).tool_calls[0].name == "mail"
    tool["function"]["strict"] = True
    with pytest.raises(SlicewayError, match=r"INVALID_ARGUMENT.*look-around"):
        client.chat(WEATHER, **options)


def test_without_a_choice_of_tool_the_model_is_not_told_of_any(client):
    options = {"max_tokens": 5, "temperature": 0, "seed": 0, "cache_salt": "none"}
    unused = client.chat(WEATHER, tools=TOOLS, tool_choice="none", **options)
    assert unused.token_ids == client.chat(WEATHER, **options).token_ids
    assert len(client.tokenize(WEATHER, tools=TOOLS)) > unused.usage.prompt_tokens + 50


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": SCHEMAS[7], "prompt_logprobs": 0},
        {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["schema", "tool"],
)
def test_the_client_resumes_within_a_grammar(server, client, options):
    options = options | {"seed": 1, "logprobs": 20}
    with Relay(server.port, drop_after=2000) as relay, Client(relay.address) as flaky:
        result = flaky.chat(WEATHER, **options)
        assert relay.drops > 1
    whole = client.chat(WEATHER, **options)
    for field in ("text", "token_ids", "prompt_logprobs", "finish_reason"):
        assert getattr(result, field) == getattr(whole, field)
    calls, expected = ([(c.name, c.arguments) for c in r.tool_calls] for r in (result, whole))
    assert calls == expected
    assert len(calls) == ("tools" in options)

import json
from contextlib import closing

import pytest

from orchestrator.batch.source import (
    LINE_LENGTH,
    BadLine,
    BatchError,
    RequestLine,
    Source,
    parse_line,
)
from tests.orchestrator.batch.samples import jsonl, request

PROMPTS = ["Grüße 😀", "one\u2028line\x85still", "last"]
TEXT = jsonl(*(request(f"r{n}", prompt=prompt) for n, prompt in enumerate(PROMPTS)))
GOOD = request("a", prompt="Hi")


def read(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    with closing(Source(str(tmp_path / "in"))) as source:
        survey = source.survey()
        return survey, list(source.lines(survey))


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n", "\n\ufeff")),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.rstrip().encode(),
        f"{TEXT}\n \n\x1a".encode(),
    ],
    ids=range(11),
)
def test_however_a_file_is_saved_it_is_the_same_input(tmp_path, data):
    survey, lines = read(tmp_path, data)
    assert [(line.number, json.loads(line.body)["prompt"]) for line in lines] == [
        *enumerate(PROMPTS, 1)
    ]
    assert survey.digest == read(tmp_path, TEXT.encode())[0].digest


@pytest.mark.parametrize(
    ("line", "code", "param", "custom_id"),
    [
        ('{"custom_id": "a", "body": {', "invalid_json_line", None, None),
        ("[1]", "invalid_json_line", None, None),
        ('{"body":' + "[" * 100_000, "invalid_json_line", None, None),
        ({"url": GOOD["url"], "body": {}}, "missing_required_parameter", "custom_id", None),
        ({"custom_id": "a", "url": GOOD["url"]}, "missing_required_parameter", "body", "a"),
        (GOOD | {"custom_id": 7}, "invalid_value", "custom_id", None),
        (GOOD | {"custom_id": ""}, "invalid_value", "custom_id", None),
        (GOOD | {"method": "GET"}, "invalid_value", "method", "a"),
        (GOOD | {"url": "/v1/embeddings"}, "invalid_url", "url", "a"),
        (GOOD | {"body": "{}"}, "invalid_value", "body", "a"),
        (GOOD | {"temperature": 0}, "unknown_parameter", "temperature", "a"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_told_apart(line, code, param, custom_id):
    bad = parse_line(4, jsonl(line).strip())
    assert (bad.number, bad.code, bad.param, bad.custom_id) == (4, code, param, custom_id)


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.parametrize(
    "form",
    [
        *("/{}", "v1/{}", "/v1/{}/", " /V1/{} ", "/openai/v1/{}", "https://example.org/v1/{}"),
        "/openai/deployments/chat/{}?api-version=2024-10-21",
    ],
)
def test_a_url_may_be_written_as_for_any_provider(form, route):
    assert parse_line(1, json.dumps(GOOD | {"url": form.format(route)})).url == f"/v1/{route}"


@pytest.mark.parametrize("prompt", ["a\ud83d", "\ud83d and more", "\ude00"], ids=range(3))
def test_a_lone_surrogate_is_named_and_its_line_keeps_its_id(prompt):
    bad = parse_line(1, json.dumps(request("a", prompt=prompt)))
    assert (bad.code, bad.custom_id) == ("invalid_json_line", "a")
    assert "lone surrogate \\ud" in bad.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(request("a", temperature=float("nan"))), "NaN or Infinity"),
        ("```jsonl", "code fence"),
        ('{"custom_id": "a",}', "trailing comma"),
    ],
    ids=range(3),
)
def test_a_line_that_is_not_json_is_told_why(text, cause):
    assert cause in parse_line(1, text).message


def test_whole_numbers_may_have_a_point():
    given = request("a", n=3.0, seed=-7.0, top_p=0.5, prompt="2.0") | {"method": " post "}
    line = parse_line(1, json.dumps(given))
    assert (line.body, line.choices) == (b'{"n":3,"seed":-7,"top_p":0.5,"prompt":"2.0"}', 3)


def test_a_bad_line_spoils_no_other_and_blank_ones_keep_their_numbers(tmp_path):
    data = jsonl(GOOD, "", request("é", prompt="Hi")).encode("latin-1")
    data += jsonl(request("b", prompt="x" * LINE_LENGTH), GOOD, request("c", prompt="Hi")).encode()
    survey, lines = read(tmp_path, data)
    assert {line.number: line.code for line in lines if isinstance(line, BadLine)} == {
        3: "invalid_encoding",
        4: "line_too_long",
        5: "duplicate_custom_id",
    }
    assert "line 1 " in lines[3].message
    assert [line.number for line in lines if isinstance(line, RequestLine)] == [1, 6]
    assert (survey.num_lines, survey.num_bad) == (5, 3)


def test_utf_16_that_is_cut_short_loses_only_its_last_line(tmp_path):
    _, lines = read(tmp_path, TEXT.encode("utf-16")[:-7])
    assert [type(line) for line in lines] == [RequestLine, RequestLine, BadLine]


@pytest.mark.parametrize(
    ("body", "choices"),
    [
        ({"prompt": [5, 6, 7]}, 1),
        ({"prompt": "Hi", "n": 3}, 3),
        ({"prompt": ["a", "b"], "n": 3}, 6),
        ({"prompt": [[5], [6, 7]]}, 2),
        *(({"prompt": "Hi", "n": n}, 1) for n in (None, "3", -2, 129, 10**30)),
    ],
)
def test_a_line_counts_as_its_choices(body, choices):
    assert parse_line(1, json.dumps(request("a", **body))).choices == choices


@pytest.mark.parametrize("changed", [TEXT.replace("last", "lost"), TEXT[:-9], TEXT * 2, ""])
def test_an_input_that_changes_during_the_job_stops_it(tmp_path, changed):
    (tmp_path / "in").write_text(TEXT)
    with closing(Source(str(tmp_path / "in"))) as source:
        survey = source.survey()
        (tmp_path / "in").write_text(changed)
        with pytest.raises(BatchError, match="changed while the job ran"):
            list(source.lines(survey))

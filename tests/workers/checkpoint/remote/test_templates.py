"""A tokenizer's files and its named chat templates, wherever the checkpoint is."""

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from orchestrator.text.processor import load_processor
from orchestrator.text.tool_calls import read_tools
from sliceway.v1 import inference_pb2 as pb
from tests.support import hub
from tests.support.range_server import Reply, xml_error
from tests.support.s3 import BUCKET, PUBLIC, set_variables
from tests.workers.checkpoint.remote.reading import opened, refusal
from workers.checkpoint.index import open_source

FOLDER = "additional_chat_templates"
USED = {f"{FOLDER}/tool_use.jinja", f"{FOLDER}/default.jinja"}
ALL = {*USED, f"{FOLDER}/rag 100%.jinja"}


@pytest.fixture
def folder(two_shards):
    return two_shards


@pytest.fixture(autouse=True)
def templates(folder):
    (folder / FOLDER).mkdir()
    for file in ALL:
        (folder / file).write_text(f"{file}: {{{{ messages[0].content }}}}")


def assert_delivers(source, folder, expected):
    assert {file for file in source.files() if "/" in file} == expected
    for file in expected:
        assert source.fetch(file) == source.fetch("config.json").parent / file
        assert source.fetch(file).read_bytes() == (folder / file).read_bytes()


@pytest.mark.parametrize("name", [hub.NAME, f"hf://{hub.NAME}"])
def test_the_hub_and_then_its_cache_have_them_all(folder, tmp_path, monkeypatch, name):
    with hub.gated_hub(folder) as (url, _):
        hub.point_at(url, tmp_path, monkeypatch)
        assert_delivers(open_source(name), folder, ALL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_delivers(open_source(hub.NAME), folder, ALL)


def test_a_bucket_has_them_all_if_it_may_be_listed(s3, folder, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    public = s3.upload(folder, f"{PUBLIC}/templates")
    assert_delivers(open_source(public), folder, USED)
    set_variables(monkeypatch, s3.env)
    s3.put(f"{PUBLIC}/templates/{FOLDER}/notes.txt", b"no template")
    assert_delivers(open_source(f"s3://{BUCKET}/{PUBLIC}/templates"), folder, ALL)


@pytest.mark.parametrize("answer", [xml_error(403, "AccessDenied"), Reply(501), Reply(200, b"<")])
def test_a_bucket_that_gives_no_listing_is_probed(server, folder, answer):
    server.intercept = lambda request: answer if request.query else None
    assert_delivers(opened("gs://model")[0], folder, USED)


def test_a_web_server_is_probed(server, url, folder):
    assert_delivers(open_source(url), folder, USED)
    server.intercept = lambda request: Reply(403) if FOLDER in request.path else None
    assert_delivers(open_source(url), folder, set())
    (folder / FOLDER / "default.jinja").unlink()
    server.intercept = lambda request: Reply(403) if "tool_use" in request.path else None
    refusal("access to .*tool_use.jinja was refused", open_source, url)


def test_every_file_of_a_tokenizer_is_looked_for_at_a_url(url, folder):
    files = {"tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"}
    files |= {"tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"}
    files |= {"chat_template.jinja", "chat_template.json"}
    for file in files:
        (folder / file).write_text("{}")
    assert files <= open_source(url).files()


@pytest.mark.parametrize("place", ["folder", "hub", "offline", "hf", "bucket", "web"])
def test_a_chat_is_rendered_by_the_template_for_its_use(place, url, folder, tmp_path, monkeypatch):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    (folder / FOLDER / "tool_use.jinja").write_text(
        "{{ tools[0].function.name }} for {{ messages[0].content }}"
    )
    name = {"folder": str(folder), "hf": f"hf://{hub.NAME}", "bucket": "s3://model", "web": url}
    with hub.gated_hub(folder) as (address, _):
        hub.point_at(address, tmp_path, monkeypatch)
        settings = Settings(load_format="dummy")
        if place == "offline":
            load_processor(inspect_model(hub.NAME, settings), settings)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        model = inspect_model(name.get(place, hub.NAME), settings)
        template = load_processor(model, settings).template
    chat = pb.Chat(messages=[pb.ChatMessage(role="user", content="Hello")])
    assert template.render(chat) == f"{FOLDER}/default.jinja: Hello"
    assert template.render(chat, read_tools([pb.Tool(name="search")])) == "search for Hello"

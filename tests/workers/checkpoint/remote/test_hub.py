"""The hub when it is busy or down, when a token is rotated, and at a chosen revision."""

import json
import pickle
import shutil
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from tests.support import hub
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.range_server import Reply
from tests.workers.checkpoint.remote.reading import assert_reads, opened, refusal, whole_reads
from workers.checkpoint import retries
from workers.checkpoint.index import open_reader, open_source
from workers.checkpoint.sources import ignore_progress

URL = f"hf://{hub.NAME}"
OLD = "01d" + "0" * 37
NAMES = pytest.mark.parametrize("name", [hub.NAME, URL])


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A pause between attempts takes no time, but moves `now` on."""
    state = SimpleNamespace(now=0.0)

    def sleep(seconds):
        state.now += max(seconds, 1e-6)

    fake = SimpleNamespace(sleep=sleep, monotonic=lambda: state.now, time=time.time)
    monkeypatch.setattr(retries, "time", fake)
    return state


@pytest.fixture
def folder(two_shards):
    return two_shards


@pytest.fixture
def the_hub(folder, tmp_path, monkeypatch):
    state = SimpleNamespace(intercept=lambda request: None, refs={"main": (hub.COMMIT, folder)})
    options = {"refs": state.refs, "intercept": lambda request: state.intercept(request)}
    with hub.gated_hub(folder, **options) as (url, state.downloads):
        hub.point_at(url, tmp_path, monkeypatch)
        yield state


def assert_loads(folder, name, **options):
    source = open_source(name, **options)
    assert_reads(folder, source, whole_reads(source))


@NAMES
@pytest.mark.parametrize("fault", [Reply(429), Reply(503), "reset"], ids=["429", "503", "reset"])
def test_each_lookup_header_and_link_may_fail_once(the_hub, folder, name, fault):
    seen = Counter()

    def once(request):
        key = request.method, request.path, request.headers.get("range")
        seen[key] += 1
        is_download = request.method == "GET" and "/resolve/" in request.path and not key[2]
        return fault if seen[key] == 1 and not is_download else None

    the_hub.intercept = once
    assert_loads(folder, name)
    assert seen["GET", f"/api/models/{hub.NAME}", None] == 2


@NAMES
def test_a_cache_without_weights_is_not_taken_for_the_model(the_hub, folder, name):
    inspect_model(name)
    faults = iter([Reply(503)] * 6)
    the_hub.intercept = lambda request: next(faults, None)
    assert inspect_model(name).checkpoint.tensors == inspect_model(str(folder)).checkpoint.tensors

    the_hub.intercept = lambda request: Reply(503)
    cause = "12 attempts: HTTP 503" if name == URL else "HTTP 503, after 12 .*cache lacks model-0"
    refusal(cause, inspect_model, name)
    if name != URL:
        assert inspect_model(name, Settings(load_format="dummy")).checkpoint is None


def test_a_lasting_fault_is_named(the_hub):
    the_hub.intercept = lambda request: Reply(503)
    refusal("hub: HTTP 503, after 12 attempt.* neither cached", inspect_model, hub.NAME)
    the_hub.intercept = lambda request: "reset"
    refusal("the hub did not answer .*after 5 attempt", inspect_model, hub.NAME)
    the_hub.intercept = lambda r: Reply(429) if r.path.endswith(".safetensors") else None
    refusal("cannot fetch model-0.* HTTP 429, after 12 attempt", inspect_model, hub.NAME)


def test_a_whole_cached_copy_is_used_instead_of_waiting(the_hub, folder, clock):
    assert_loads(folder, hub.NAME)
    the_hub.intercept = lambda request: Reply(429, headers=(("Retry-After", "300"),))
    assert_loads(folder, hub.NAME)
    assert clock.now == 0


def limited(clock, header, applies):
    """Refuses the requests to which it `applies`, until 200 s have passed."""
    refused = []

    def intercept(request):
        if clock.now < 200 and applies(request):
            refused.append(request)
            return Reply(429, headers=[(header[0], header[1].format(round(200 - clock.now)))])
        return None

    return intercept, refused


STEPS = {
    "lookup": lambda request: request.path.startswith("/api/"),
    "config": lambda request: request.path.endswith("/config.json"),
    "link": lambda request: request.method == "HEAD" and "model-00001" in request.path,
    "range": lambda request: request.method == "GET" and "model-00001" in request.path,
}


@pytest.mark.parametrize("header", [("Retry-After", "{}"), ("RateLimit", '"api";r=0;t={}')])
@pytest.mark.parametrize("step", STEPS)
def test_streaming_waits_as_long_as_it_is_told(the_hub, folder, clock, step, header, caplog):
    the_hub.intercept, refused = limited(clock, header, STEPS[step])
    assert_loads(folder, URL)
    assert 200 <= clock.now < 201
    assert len(refused) == (2 if step == "range" else 1)
    assert "HTTP 429, with a request to wait 200 s" in caplog.text


def test_a_web_server_is_waited_for_too(server, url, folder, clock):
    server.intercept, _ = limited(clock, ("Retry-After", "{}"), lambda request: True)
    assert_reads(folder, *opened(url))
    assert 200 <= clock.now < 201


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("wait", "waited"), [(86400, 0), (250, 500), (1, 590)])
def test_no_wait_goes_past_the_deadline(the_hub, clock, step, wait, waited):
    told = Reply(429, headers=(("Retry-After", wait),))
    the_hub.intercept = lambda request: told if STEPS[step](request) else None
    refusal(f"HTTP 429, with a request to wait {wait} s", open_source, URL)
    assert waited - 1 <= clock.now <= min(waited + 10, 600)


@pytest.mark.parametrize("name", [hub.NAME, URL])
def test_a_server_that_stops_need_not_wait_for_the_hub(the_hub, folder, clock, name):
    def stop_meanwhile(request):
        if request.path.endswith(".safetensors"):
            retries.end_pauses()
            return Reply(429, headers=(("Retry-After", "300"),))
        return None

    the_hub.intercept = stop_meanwhile
    refusal("was abandoned, after HTTP 429", inspect_model, name)
    assert clock.now == 0
    faults = iter([Reply(503)])
    the_hub.intercept = lambda request: next(faults, None)
    assert_loads(folder, name)


def test_no_further_file_is_asked_for_after_a_failure():
    asked = []
    with pytest.raises(ValueError, match="two"):
        retries.for_each_file(lambda file: asked.append(file) or int(file), ["1", "two", "3"], 1)
    assert asked == ["1", "two"]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 7 "}, 7),
        ({"retry-after": "Fri, 01 Jan 2027 00:01:30 GMT", "date": "1 Jan 2027 00:00:00 GMT"}, 90),
        ({"retry-after": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
        ({"retry-after": "7", "ratelimit": '"resolvers";r=0;t=60'}, 60),
        ({"ratelimit": '"resolvers";r=2999;t=60'}, 0),
        *(({"retry-after": junk}, 0) for junk in ("", "-5", "nan", "soon", "1 Jan 99999 0:0 GMT")),
    ],
)
def test_each_form_of_retry_after_is_read(headers, seconds):
    assert retries.retry_after(headers) == seconds


@pytest.fixture
def rotate(the_hub, tmp_path, monkeypatch):
    """Makes the hub accept only a new token, and puts that in the file of `hf auth login`."""

    def rotate(token):
        monkeypatch.setattr(hub, "TOKEN", token)
        (tmp_path / "token").write_text(f"{token}\n")

    monkeypatch.delenv("HF_TOKEN")
    rotate("hf_first")
    return rotate


@NAMES
def test_a_host_that_joins_later_is_sent_the_rotated_token(rotate, folder, tmp_path, name):
    source = open_source(name)
    reads = whole_reads(source)
    rotate("hf_second")
    sent = pickle.dumps(source)
    (tmp_path / "token").unlink()  # That host has none of its own.
    assert_reads(folder, pickle.loads(sent), reads)


@NAMES
def test_a_token_that_is_rotated_during_a_load_is_read_again(rotate, folder, name):
    source = open_source(name)
    reads = whole_reads(source)
    reader = open_reader(pickle.loads(pickle.dumps(source)), ignore_progress)
    rotate("hf_second")
    assert [part.shape for part in reader.stream(reads)] == [read.region.shape for read in reads]
    copy = source.fetch("generation_config.json")
    assert copy.read_bytes() == (folder / "generation_config.json").read_bytes()


def test_the_controllers_token_comes_before_a_hosts_own(the_hub, folder, monkeypatch):
    sent = pickle.dumps(open_source(hub.NAME))
    monkeypatch.setenv("HF_TOKEN", "hf_of_another_account")
    assert pickle.loads(sent).fetch("generation_config.json").is_file()


@pytest.fixture
def old(the_hub, folder, tmp_path):
    """An earlier commit, with other weights and another config."""
    earlier = shutil.copytree(folder, tmp_path / "old")
    edit_json(earlier / "config.json", max_position_embeddings=77)
    for shard in earlier.glob("*.safetensors"):
        edit_tensors(shard, lambda tensors: tensors.update({k: -v for k, v in tensors.items()}))
    the_hub.refs |= dict.fromkeys(["v1", "refs/pr/3"], (OLD, earlier))
    return earlier


@NAMES
@pytest.mark.parametrize("revision", ["refs/pr/3", OLD])
def test_hosts_load_the_revisions_commit_after_it_has_moved(the_hub, old, folder, name, revision):
    model = inspect_model(name, Settings(revision=revision))
    assert model.config.max_positions == 77
    the_hub.refs["refs/pr/3"] = hub.COMMIT, folder
    assert_reads(old, model.source, whole_reads(model.source))
    assert {commit for _, commit, _ in the_hub.downloads} == {OLD}


def test_each_revision_is_found_in_the_cache_offline(old, folder, monkeypatch):
    assert_loads(old, hub.NAME, revision="refs/pr/3")
    assert_loads(folder, hub.NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(old, hub.NAME, revision="refs/pr/3")
    assert_loads(old, hub.NAME, revision=OLD)
    assert_loads(folder, hub.NAME, revision="")
    settings = Settings(revision="v1")
    refusal(
        "revision v1 .*HF_HUB_OFFLINE is set.* neither cached", inspect_model, hub.NAME, settings
    )


def test_the_revision_is_not_the_drafts(old):
    draft = json.dumps({"model": hub.NAME, "num_speculative_tokens": 2})
    model = inspect_model(hub.NAME, Settings(revision="v1", speculative_config=draft))
    assert (model.source.commit, model.draft.source.commit) == (OLD, hub.COMMIT)


def test_a_revision_that_cannot_be_meant_is_refused(the_hub, server, url, folder):
    settings = Settings(revision="v2")
    for name in (hub.NAME, URL):
        refusal("no branch, tag or commit 'v2'", inspect_model, name, settings)
    for place in (str(folder), url, "s3://model", "gs://model"):
        refusal("--revision v2 is for a model on the hub", inspect_model, place, settings)
    assert server.requests == []
    for revision in ("../../x", "/etc/hostname", "a\nb"):
        refusal("must be a branch", inspect_model, hub.NAME, replace(settings, revision=revision))

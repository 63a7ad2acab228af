"""A server still does for its clients what released ones did."""

import pytest

from sliceway import Client, SlicewayError
from tests.release import served
from tests.release.facts import assert_kept, load


@pytest.fixture(scope="module")
def server(models):
    with served.llama_server(models) as server:
        yield server


def test_a_checkpoint_keeps_its_fingerprint_and_digests(release, server):
    assert_kept(release / "identity.json", served.identity(server))


def test_a_stream_that_began_on_a_release_resumes(release, server):
    for stream in load(release / "streams.json").values():
        assert served.resume(server, stream["request"]) == (stream["tokens"], stream["text"])


def test_options_keep_their_meaning(release, server):
    assert_kept(release / "answers.json", served.answers(server))


def test_routes_keep_their_methods_statuses_and_shapes(release, server):
    assert_kept(release / "routes.json", served.routes(server))


def test_metrics_keep_their_names_types_labels_and_units(release, server):
    assert_kept(release / "metrics.json", served.metrics(server))


def test_commands_keep_the_keys_and_types_of_their_json(release, server):
    assert_kept(release / "commands.json", served.commands_json(server))


def test_the_server_and_the_sdk_take_their_keys_from_variables(server, models, monkeypatch):
    for name in served.KEYS:
        monkeypatch.delenv(name, raising=False)
    with Client(server.address) as client:
        for call in (client.status, lambda: client.unload_adapter("tuned")):
            with pytest.raises(SlicewayError, match="UNAUTHENTICATED"):
                call()
    for name, key in served.KEYS.items():
        monkeypatch.setenv(name, key)
    with Client(server.address) as client:
        assert client.load_adapter("twin", models / "adapter") in client.status().adapters
        client.unload_adapter("twin")

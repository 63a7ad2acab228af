"""The Run:ai streamer reads a bucket with the settings that our own reader uses."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from tests.support.range_server import Reply
from tests.support.s3 import KEY_ID, PUBLIC, SECRET, set_variables
from tests.workers.checkpoint.remote.reading import refusal
from workers.checkpoint.index import list_tensors, open_source
from workers.loading import runai

LIMIT = "RUNAI_STREAMER_MEMORY_LIMIT"
with_plugins = pytest.mark.skipif(
    not (find_spec("runai_model_streamer_s3") and find_spec("runai_model_streamer_gcs")),
    reason="it needs the [runai] extra",
)


@pytest.fixture
def folder(two_shards, server, monkeypatch):
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", server.url)
    return two_shards


def streamed(place):
    factory = inspect_model(str(place), Settings(load_format="runai_streamer")).factory
    return {name: tensor.clone() for name, tensor in factory(lambda name: True)}


def assert_streams(folder, place):
    before = dict(os.environ)
    stored = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    torch.testing.assert_close(streamed(place), stored, rtol=0, atol=0)
    assert dict(os.environ) == before


@with_plugins
def test_an_endpoint_with_a_host_name(s3, folder, monkeypatch):
    by_name = {"AWS_ENDPOINT_URL": s3.url.replace("127.0.0.1", "localhost")}
    set_variables(monkeypatch, s3.env | by_name)
    assert_streams(folder, s3.upload(folder, "by name"))


@with_plugins
def test_a_profiles_keys_and_the_endpoint_for_s3_alone(s3, folder, tmp_path, monkeypatch):
    keys = f"[work]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "credentials").write_text(keys, "utf-8-sig")
    set_variables(monkeypatch, {"AWS_PROFILE": "work", "AWS_ENDPOINT_URL_S3": s3.url})
    assert_streams(folder, s3.upload(folder, "by-profile"))


@with_plugins
@pytest.mark.parametrize("told", [True, False], ids=["skip signature", "no credentials"])
def test_a_public_folder_is_read_unsigned(s3, folder, server, monkeypatch, told):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    if told:
        wrong = {"AWS_SECRET_ACCESS_KEY": "wrong", "AWS_SKIP_SIGNATURE": "true"}
        set_variables(monkeypatch, s3.env | wrong)
    assert_streams(folder, s3.upload(folder, f"{PUBLIC}/streamed"))
    assert server.requests == []  # The metadata service was not asked.


@with_plugins
@pytest.mark.slow
def test_the_buckets_region_is_used(server, folder, monkeypatch):
    set_variables(monkeypatch, {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET})
    moved = Reply(301, headers=(("x-amz-bucket-region", "eu-west-4"),))
    server.intercept = lambda r: (
        None if "/eu-west-4/s3/" in r.headers.get("authorization", "") else moved
    )
    assert_streams(folder, "s3://model")


@with_plugins
@pytest.mark.slow
def test_cloud_storage_at_another_endpoint(server, folder, monkeypatch):
    def json_api(request):
        if (name := request.path.partition("/b/model/o/")[2]) == "":
            return None
        data = (folder / name).read_bytes()
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        span = f"bytes {first}-{last}/{len(data)}"
        return Reply(206, data[first : last + 1], (("Content-Range", span),))

    server.intercept = json_api
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"{server.url}/elsewhere")
    # In a process of its own, because the streamer keeps to the first cloud that it reads.
    code = f"from {__name__} import *; assert_streams(Path(sys.argv[1]), 'gs://model')"
    command = [sys.executable, "-c", f"from pathlib import Path; {code}", folder]
    subprocess.run(command, check=True, timeout=300)
    assert all(r.path.startswith(("/model", "/storage/v1/b/model/")) for r in server.requests)
    assert not any("authorization" in request.headers for request in server.requests)


def test_each_load_has_its_own_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(runai, "_WINDOW_BYTES", 0)
    for size in (100, 100_000):
        save_file({"a": torch.ones(size)}, tmp_path / "model.safetensors")
        factory = runai.RunaiStreamer(str(tmp_path), list_tensors(open_source(str(tmp_path))))
        assert [float(tensor.sum()) for _, tensor in factory(lambda name: True)] == [size]
    assert LIMIT not in os.environ


@pytest.mark.parametrize("limit", ["99", "4GB"])
def test_a_memory_limit_that_cannot_work_is_named(folder, monkeypatch, limit):
    monkeypatch.setenv(LIMIT, limit)
    refusal(f"{LIMIT} is '{limit}'. Give at least the", streamed, folder)


def test_a_file_that_it_cannot_read_is_named(folder):
    factory = inspect_model(str(folder), Settings(load_format="runai_streamer")).factory
    shard = min(folder.glob("*.safetensors"))
    shard.unlink()
    refusal(f"streamer cannot read {shard}", list, factory(lambda name: True))

import pytest

from tests.support.checkpoints import copy_of
from tests.support.range_server import RangeServer
from tests.support.s3 import cloudless, seaweed, set_variables


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """It serves `tmp_path`, and stands in for every cloud's endpoint and metadata service."""
    with RangeServer(tmp_path) as running:
        set_variables(monkeypatch, cloudless(tmp_path, running.url))
        yield running


@pytest.fixture
def folder(tiny, tmp_path):
    """A sharded checkpoint, which `server` has at /model."""
    return copy_of(tiny("qwen3", shard_size="200KB"), tmp_path)


@pytest.fixture
def two_shards(tiny, tmp_path):
    """What `folder` is in modules whose tests open it many times."""
    return copy_of(tiny("qwen3", shard_size="1MB"), tmp_path)


@pytest.fixture
def url(server, folder):
    return f"{server.url}/model"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("s3")) as running:
        yield running

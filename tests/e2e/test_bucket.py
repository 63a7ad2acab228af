"""Serving from a real S3 server."""

import pytest

from tests.support.clients import assert_matches_reference
from tests.support.processes import SMALL, Server, free_port
from tests.support.s3 import SECRET, cloudless, seaweed, set_variables


@pytest.mark.slow
def test_four_stages_stream_from_s3(tiny, tmp_path_factory, monkeypatch):
    folder, home = tiny("qwen3", shard_size="200KB"), tmp_path_factory.mktemp("home")
    set_variables(monkeypatch, cloudless(home, f"http://127.0.0.1:{free_port()}"))
    with seaweed(tmp_path_factory.mktemp("s3")) as s3:
        url = s3.upload(folder, "tiny/v1")
        with Server(url, "-pp", 4, *SMALL, env=s3.env) as server:
            status = server.ready()
            assert_matches_reference(server.client, folder)
            assert SECRET not in server.log
    assert (status.model, len(status.workers)) == (url, 4)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert 0.9 < sum(worker.bytes_read for worker in status.workers) / size <= 1.1

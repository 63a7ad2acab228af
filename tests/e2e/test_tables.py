"""Qwen4Exp with its table on disk, on the second of two stages that each span two hosts."""

import os
from functools import partial

import pytest

from sliceway import SlicewayError
from tests.support import reference, web
from tests.support.checkpoints import copy_of
from tests.support.clients import assert_becomes_idle
from tests.support.hybrid import prompts
from tests.support.processes import Server
from tests.support.spec_decode import speculating
from tests.support.streams import recovered, run_streams, strike

pytestmark = pytest.mark.slow

LENGTH = 40
JOBS = [
    {"prompt": prompt, "max_tokens": LENGTH, "temperature": 0, "ignore_eos": True, "timeout": 300}
    for prompt in prompts()[:3]
]


@pytest.fixture(scope="module")
def base(tiny):
    kinds = ["indexed_attention", "linear_attention"]
    return tiny("qwen4_exp", num_hidden_layers=2, layer_types=kinds)


@pytest.fixture(scope="module")
def expected(base):
    return [reference.greedy(base, job["prompt"], LENGTH) for job in JOBS]


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    return copy_of(base, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(folder):
    flags = ["-pp", 2, "-tp", 2, "--devices-per-host", 1, "--table-placement", "disk"]
    flags += ["--max-num-seqs", 4, "--max-num-batched-tokens", 8, "--kv-cache-tokens", 512]
    flags += ["--speculative-config", speculating()["speculative_config"]]
    with Server(folder, *flags) as server:
        server.ready()
        yield server


def test_tokens_match_and_lookups_are_counted(server, expected):
    assert run_streams(server.client, jobs=JOBS) == expected
    workers = server.client.status().workers
    assert [worker.table_rows_read > 300 for worker in workers] == [False, False, True, True]
    counted = {key[0] for key, value in web.metrics(server.url).items() if value > 0}
    assert {"sliceway:table_rows_read_total", "sliceway:table_wait_seconds_total"} <= counted
    assert server.client.status().speculation.draft_tokens > 0
    assert server.client.generate(**JOBS[2]).usage.cached_tokens > 0


def test_a_cut_file_fails_requests_by_name_until_it_is_put_back(server, folder, expected):
    file, client = folder / "model.safetensors", server.client
    whole, before = file.read_bytes(), client.status()
    os.truncate(file, 4096)
    for job in JOBS:
        with pytest.raises(SlicewayError, match=r"stage 1 .* model\.safetensors is cut off"):
            client.generate(**job)
    assert_becomes_idle(client)
    assert "model.safetensors is cut off" in client.status().last_failure
    file.write_bytes(whole)
    assert run_streams(client, jobs=JOBS) == expected
    assert client.status().recoveries == before.recoveries


def test_streams_outlive_the_tables_host(server, expected):
    before = server.ready()
    assert run_streams(server.client, partial(strike, before, 1, rank=1), JOBS) == expected
    assert recovered(server.client, before)[1] == {1}

"""What a host fetches, and how it copes with a server that misbehaves."""

import os
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.processes import wait_until
from tests.support.range_server import Reply, xml_error
from tests.workers.checkpoint.remote.reading import (
    BRISK,
    assert_reads,
    host_reader,
    opened,
    refusal,
)
from workers.checkpoint.reader import Region
from workers.checkpoint.remote.source import Window
from workers.checkpoint.retries import Retry

MB = 1 << 20


@pytest.fixture
def publish(server, tmp_path):
    def publish(tensors, retry=BRISK):
        (tmp_path / "config.json").write_text("{}")
        save_file(tensors, tmp_path / "model.safetensors")
        found = opened(server.url, retry)
        server.forget()
        return found

    return publish


def noise(count, shape):
    rng = np.random.default_rng(0)
    return {f"t{number:05}": rng.random(shape, np.float32) for number in range(count)}


def read_all(source, reads):
    return list(host_reader(source).stream(reads))


def fetching_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fetch")]


@pytest.mark.parametrize("window", [Window(), Window(size=0), Window(9000, 2, 1000)])
def test_regions_are_what_safetensors_reads(publish, server, tmp_path, window):
    odd = {"scalar": np.array(3, np.float32), "vector": np.arange(7, dtype=np.float16)}
    source, (scalar, matrix, other, vector) = publish(noise(2, (30, 11)) | odd)
    regions = [(5, 9, 0, 11), (3, 28, 4, 9), (0, 30, 6, 6), (8, 8, 0, 11), (0, 30, 0, 11)]
    parts = [matrix._replace(region=Region(*region)) for region in regions]
    reads = [vector, other, *parts, scalar, other, vector._replace(region=Region(2, 5, 0, 1))]
    assert assert_reads(tmp_path, replace(source, window=window), reads) == sum(server.bodies)


def test_a_column_shard_costs_its_rows_in_one_request(publish, server, tmp_path):
    source, (read,) = publish(noise(1, (30, 11)))
    assert_reads(tmp_path, source, [read._replace(region=Region(10, 20, 3, 5))])
    assert server.bodies == [10 * 11 * 4]


def test_thousands_of_small_reads_in_any_order_are_one_request(publish, server, tmp_path):
    source, reads = publish(noise(2000, (2, 3)))
    assert_reads(tmp_path, source, reads[::-2] + reads[::2])
    assert server.bodies == [2000 * 24]


def test_requests_overlap_and_keep_within_the_window(publish, server):
    source, reads = publish(noise(12, (250,)))
    together = threading.Barrier(4, timeout=30)

    def gather(request):
        if len(server.requests) <= 4:
            together.wait()

    server.intercept = gather
    stream = host_reader(replace(source, window=Window(4000, 8, 1000))).stream(reads)
    for taken, _ in enumerate(stream):
        wait_until(lambda taken=taken: len(server.bodies) >= min(taken + 4, 12))
        assert len(server.requests) == min(taken + 4, 12)
    assert not together.broken


@pytest.mark.parametrize(
    "fault",
    [Reply(503), Reply(429), xml_error(400, "RequestTimeout"), "reset", "cut", "narrow"],
    ids=str,
)
def test_planning_and_loading_survive(server, folder, url, fault):
    seen = Counter()

    def twice_in_three(request):
        key = request.path, request.headers["range"]
        seen[key] += 1
        return fault if seen[key] % 3 else None

    server.intercept = twice_in_three
    assert_reads(folder, *opened(url))
    of_weights = [count for (_, wanted), count in seen.items() if "=0-" not in wanted]
    assert set(of_weights) == {3}


def test_a_cut_reply_is_resumed_and_each_gain_renews_the_attempts(publish, server, tmp_path):
    source, reads = publish(noise(1, (2 * MB,)), replace(BRISK, attempts=2))
    server.intercept = lambda request: "cut" if len(server.requests) <= 3 else None
    assert_reads(tmp_path, source, reads)
    assert len(server.bodies) == 4
    assert sum(server.bodies) < 12 * MB  # Starting over each time would take 20.


def test_a_silent_server_is_asked_again(publish, server, tmp_path):
    source, reads = publish(noise(1, (99,)), replace(BRISK, silence_s=0.3))
    server.intercept = lambda request: "stall" if len(server.requests) == 1 else None
    assert_reads(tmp_path, source, reads)
    assert len(server.requests) > 1


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        # One more request looks for a Retry-After.
        (xml_error(503, "SlowDown"), "safetensors after 6 attempts: HTTP 503 SlowDown", 7),
        ("reset", "after 6 attempts: the connection broke", 6),
        (Reply(403), r"access to .*safetensors was refused \(HTTP 403\)", 1),
        ("whole", "ignores Range", 1),
    ],
)
def test_a_lasting_fault_is_named(publish, server, fault, message, requests):
    source, reads = publish(noise(1, (99,)))
    server.intercept = lambda request: fault
    refusal(message, read_all, source, reads)
    assert len(server.requests) == requests
    assert fetching_threads() == []


def test_closing_the_stream_ends_requests_that_are_backing_off(publish, server):
    source, reads = publish(noise(8, (250,)), Retry(attempts=1000, first_pause_s=10))
    first = f"bytes={reads[0].tensor.offset}-"
    server.intercept = lambda r: None if r.headers["range"].startswith(first) else Reply(500)
    stream = host_reader(replace(source, window=Window(8000, 3, 1000))).stream(reads)
    next(stream)
    wait_until(lambda: len(server.requests) == 4)
    stream.close()
    assert fetching_threads() == []
    assert len(server.requests) == 4


def rewrite(path):
    """Other bytes of the same size, a minute later."""
    later = path.stat().st_mtime + 60
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, (later, later))


@pytest.mark.parametrize(
    ("validators", "change", "how"),
    [
        (["ETag"], rewrite, "etag"),
        (["Last-Modified"], rewrite, "modified"),
        ([], lambda path: path.write_bytes(path.read_bytes() + b"more"), "size"),
        (["ETag"], lambda path: path.write_bytes(b"short"), "it is shorter"),
        (["ETag"], lambda path: path.unlink(), "it is gone"),
    ],
)
def test_a_change_is_noticed_by_this_load_and_the_next(
    publish, server, tmp_path, validators, change, how
):
    server.validators = validators
    source, reads = publish(noise(2, (99,)))
    begun = host_reader(replace(source, window=Window(size=0))).stream(reads)
    next(begun)
    change(tmp_path / "model.safetensors")
    message = rf"model.safetensors has changed since the server started \({how}"
    refusal(message, next, begun)
    refusal(message, read_all, source, reads)


def test_the_halves_of_a_resumed_reply_are_of_one_version(publish, server, tmp_path):
    source, reads = publish(noise(1, (MB,)))
    path = tmp_path / "model.safetensors"
    server.intercept = lambda request: "cut" if len(server.requests) == 1 else rewrite(path)
    refusal("has changed", read_all, source, reads)

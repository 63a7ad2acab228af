"""No request takes over 300 MB, keeps it, or works on. benchmarks/stalls.py has the times."""

import resource
import time

import psutil
import pytest

from benchmarks.heavy_requests import HEAVY_REQUESTS, added_memory, grammar_processes, send
from tests.support.processes import wait_until

MOST_MB = 300
TOO_LONG, TOO_COMPLEX = "the prompt is too long", "too complex"
EXPECTED = {
    "15 MB of words": TOO_LONG,
    "15 million spaces": TOO_LONG,
    "15 million dashes": TOO_LONG,
    "twelve prompts of 1.5 million spaces": TOO_LONG,
    "a message of 15 MB with an emoji": TOO_LONG,
    "a message of 8 MB with an emoji": TOO_LONG,
    "2 million token ids": TOO_LONG,
    "16 million token ids over gRPC": "the limit is 2097152",
    "a million empty messages": "the limit is",
    "8 million empty messages over gRPC": "over 524288 fields",
    "a regex of 100,000 a?": TOO_COMPLEX,
    "four regexes of 20,000 a?": TOO_COMPLEX,
    "those, with 8 prompts and n of 128": '"completion_tokens":1024',
}


@pytest.fixture
def capped(server, client):
    """The controller, which cannot take the machine down if a bound is lost."""
    client.generate("Hi", regex="a")  # The first grammar starts their root process.
    controller = psutil.Process(server.process.pid)
    usual = controller.rlimit(resource.RLIMIT_DATA)
    controller.rlimit(resource.RLIMIT_DATA, (controller.memory_info().data + (700 << 20), usual[1]))
    yield controller
    controller.rlimit(resource.RLIMIT_DATA, usual)


def is_idle(controller):
    processes = [controller, *grammar_processes(controller)]
    for process in processes[1:]:
        process.cpu_percent()
    return controller.cpu_percent(0.2) + sum(p.cpu_percent() for p in processes[1:]) < 25


@pytest.mark.parametrize("name", EXPECTED)
def test_a_heavy_request_takes_little_memory_and_no_work_outlasts_it(server, capped, name):
    heavy = HEAVY_REQUESTS[name]()
    with added_memory(capped.pid) as added:
        replies = send(heavy, server.http_port, server.port)
        time.sleep(0.3)  # What a refusal leaves in reference cycles is collected after 0.2 s.
        wait_until(lambda: is_idle(capped), 3)
    assert all(EXPECTED[name] in reply for _, reply in replies), replies[0][1][:500]
    assert added.peak_mb < MOST_MB
    assert added.kept_mb < MOST_MB / 2


@pytest.mark.parametrize("name", ["15 MB of words", "16 million token ids over gRPC"])
def test_what_refused_requests_took_does_not_pile_up(server, capped, name):
    heavy = HEAVY_REQUESTS[name]()
    with added_memory(capped.pid) as added:
        for _ in range(12):
            send(heavy, server.http_port, server.port)
            wait_until(lambda: is_idle(capped), 3)
    assert added.kept_mb < MOST_MB / 2

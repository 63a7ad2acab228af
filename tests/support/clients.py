"""Checks that go through the SDK."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import reference
from tests.support.processes import wait_until


def concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def health(address):
    """The standard answer, and the detail that comes with it."""
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply, call = check.with_call(
            health_pb2.HealthCheckRequest(), timeout=60, wait_for_ready=True
        )
        detail = dict(call.trailing_metadata()).get("sliceway-detail", "")
        return reply.ServingStatus.Name(reply.status), unquote(detail)


def assert_matches_reference(client, folder):
    options = {"max_tokens": reference.NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    prompts = reference.prompts()
    results = concurrently(lambda prompt: client.generate(prompt, logprobs=5, **options), prompts)
    for prompt, result in zip(prompts, results, strict=True):
        reported = [(own.logprob, own.top) for own in result.logprobs]
        reference.assert_matches(folder, prompt, result.token_ids, reported)


def assert_becomes_idle(client, timeout=30):
    wait_until(lambda: client.status().kv.used_pages == 0, timeout)
    status = client.status()
    assert (status.requests.running, status.requests.waiting) == (0, 0)
    assert status.kv.free_pages + status.kv.cached_pages == status.kv.total_pages

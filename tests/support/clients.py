"""Checks that go through the SDK."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import reference
from tests.support.processes import wait_until


def concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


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

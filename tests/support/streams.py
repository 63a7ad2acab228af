"""Streams to disturb, and what they give when nothing does."""

import os
import signal
import threading

from tests.support import reference
from tests.support.clients import assert_becomes_idle, concurrently
from tests.support.processes import wait_until

LENGTH = 300
LONG_CONTEXT = {"max_position_embeddings": 2048}
ROOMY = ["--max-num-seqs", 8, "--max-num-batched-tokens", 8, "--kv-cache-tokens", 4096]
JOBS = [
    {"prompt": prompt, "temperature": n % 2, "seed": n, "repetition_penalty": 1.1}
    | {"max_tokens": LENGTH, "ignore_eos": True, "timeout": 200}
    for n, prompt in enumerate(reference.prompts([5, 9, 16, 17, 3, 30, 1, 12]))
]


def run_streams(client, disturb=None, jobs=JOBS):
    """Each job's tokens. `disturb` is called once, when the first stream has its 20th token."""
    once = threading.Lock()

    def read(job):
        tokens = []
        for chunk in client.stream(**job):
            tokens += chunk.token_ids
            if disturb and len(tokens) >= 20 and once.acquire(blocking=False):
                disturb()
        assert chunk.usage.completion_tokens == len(tokens)
        return tokens

    return concurrently(read, jobs)


def pids(status):
    return {(w.replica, w.stage, w.rank): w.pid for w in status.workers}


def strike(status, stage, number=signal.SIGKILL, rank=0, replica=0):
    os.kill(pids(status)[replica, stage, rank], number)


def recovered(client, before):
    """The status once it has recovered since `before`, and the stages that were replaced."""

    def again():
        status = client.status()
        return status.state == "ready" and status.recoveries > before.recoveries and status

    after = wait_until(again, 200)
    assert_becomes_idle(client)
    assert after.weights_fingerprint == before.weights_fingerprint
    assert after.compilations_since_ready == 0
    return after, {place[1] for place, pid in pids(after).items() if pid != pids(before)[place]}

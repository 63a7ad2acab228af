"""Drafts and adapters on stages that span hosts."""

from functools import partial

import pytest

from tests.support.adapters import greedy
from tests.support.eagle import write_eagle
from tests.support.processes import Server
from tests.support.spec_decode import speculating
from tests.support.streams import JOBS, LONG_CONTEXT, recovered, run_streams, strike

pytestmark = pytest.mark.slow


def test_an_eagle_head_and_an_adapter_outlive_a_host_of_either_stage(tiny, lora, tmp_path):
    base = tiny("llama", **LONG_CONTEXT)
    adapter, speculation = lora(base, "everything"), speculating(write_eagle(tmp_path, base))
    flags = ["-pp", 2, "-tp", 2, "--devices-per-host", 1, "--failure-timeout", 10]
    flags += ["--max-num-seqs", 8, "--max-num-batched-tokens", 8, "--kv-cache-tokens", 1024]
    flags += ["--speculative-config", speculation["speculative_config"]]
    common = {"max_tokens": 50, "repetition_penalty": 1}
    # When it is hot enough, a random head is often right.
    jobs = [JOBS[0] | common | {"lora": "a"}, JOBS[1] | common | {"temperature": 30}]
    with Server(base, *flags, "--lora-modules", f"a={adapter}") as server:
        status, client = server.ready(), server.client
        undisturbed = run_streams(client, jobs=jobs)
        assert undisturbed[0] == greedy(base, adapter, jobs[0]["prompt"], 50)[0]
        counts = client.status().speculation
        assert 0 < counts.accepted_tokens < counts.draft_tokens
        for stage in (0, 1):
            found = run_streams(client, partial(strike, status, stage, rank=1), jobs)
            assert found == undisturbed
            status, replaced = recovered(client, status)
            assert replaced == {stage}

"""Recurrent state, a table, scoring and grammars in the same steps, over two stages."""

import numpy as np
import pytest

from tests.release.checkpoints import VOCABULARY, write_tokenizer
from tests.support import reference
from tests.support.checkpoints import copy_of
from tests.support.clients import assert_becomes_idle
from tests.support.processes import Server
from tests.support.traffic import mixed_jobs, run_together

pytestmark = pytest.mark.slow


def test_mixed_traffic_with_recurrent_state_is_right_and_compiles_nothing(tiny, tmp_path):
    kinds = ["indexed_attention", "linear_attention"]
    base = tiny("qwen4_exp", num_hidden_layers=2, layer_types=kinds, vocab_size=VOCABULARY)
    folder = copy_of(base, tmp_path)
    write_tokenizer(folder)
    # Pages are scarce, so a request may also lose its state and be computed again.
    flags = ["-pp", 2, "--table-placement", "disk", "--kv-cache-tokens", 160]
    flags += ["--max-num-seqs", 6, "--max-num-batched-tokens", 16]
    jobs = mixed_jobs(45, VOCABULARY, long_prompt=100)
    with Server(folder, *flags) as server:
        server.ready()
        results = run_together(server.client, jobs)
        assert_becomes_idle(server.client)
        status = server.client.status()
    assert (status.compilations_since_ready, status.recoveries) == (0, 0)

    for job, result in zip(jobs, results, strict=True):
        first, *rest = job["prompt"] + result.token_ids
        if rest:
            expected = reference.logprobs(base, [first], rest)[range(len(rest)), rest]
            of_prompt, of_output = np.split(expected, [len(job["prompt"]) - 1])
            for found, own in ((result.prompt_logprobs, of_prompt), (result.logprobs, of_output)):
                if found:
                    np.testing.assert_allclose([e.logprob for e in found], own, atol=1e-3, rtol=0)

"""Settings and requests with which speculation has something to accept and to reject."""

import json

from orchestrator.scheduling.request import Request
from tests.support import reference
from workers.messages.steps import Sampling

# It keeps a random model to a few tokens, so that it repeats itself now and then.
FEW_TOKENS = tuple((token, 40.0) for token in (5, 17, 60))


def speculating(model=None, **keys):
    """Flags that make a pipeline guess whenever it can."""
    method = {"model": str(model)} if model else {"method": "ngram", "prompt_lookup_min": 1}
    config = {"num_speculative_tokens": 3, "back_off": False, **method, **keys}
    return {"speculative_config": json.dumps(config), "max_num_seqs": 8}


def varied_requests(adapter=None):
    """Greedy first; then every option that has to hold at each position of a draft."""
    short, page, long = reference.prompts()
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.2}
    stopping = Sampling(3.0, seed=4, logit_bias=FEW_TOKENS)
    return [
        Request(long, Sampling(logprobs=5), 40),
        Request(short, Sampling(8.0, seed=1, logprobs=2), 40, adapter=adapter),
        Request(page, Sampling(2.0, 30, 0.9, seed=2, logit_bias=FEW_TOKENS, **penalties), 41),
        Request(short, Sampling(logit_bias=FEW_TOKENS, logprobs=0, **penalties), 30),
        Request(page, stopping, 40, frozenset([17]), min_tokens=14, prompt_logprobs=1),
    ]


def assert_same_as_without(pipeline, adapter=None):
    """With the CPU kernels at width one, to the last bit."""
    pipeline.restart(speculating=False)
    expected = pipeline.run(varied_requests(adapter))
    pipeline.restart()
    found = pipeline.run(varied_requests(adapter))
    found += [pipeline.run([request])[0] for request in varied_requests(adapter)]
    assert found == expected * 2
    assert found[0].token_ids == reference.greedy(pipeline.folder, reference.prompts()[2], 40)
    accepted = sum(len(answer.token_ids) - answer.steps for answer in found)
    assert 10 < accepted < sum(answer.num_drafted for answer in found) - 10
    assert pipeline.scheduler.kv_cache.pages.num_used == 0

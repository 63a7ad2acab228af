from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.checkpoints import copy_of, edit_tensors
from tests.support.local import LocalPipeline
from workers.messages.steps import Sampling
from workers.runtime.sampling import sampler

pytestmark = pytest.mark.usefixtures("quick_compiles")

PROMPT = reference.prompts([20])[0]


@pytest.fixture(scope="module")
def pipeline(tiny):
    return LocalPipeline(tiny("llama"))


def test_repetition_penalty_matches_transformers(pipeline):
    expected = reference.greedy(pipeline.folder, PROMPT, 60, repetition_penalty=1.8)
    assert expected != reference.greedy(pipeline.folder, PROMPT, 60)
    requests = [Request(PROMPT, Sampling(repetition_penalty=r), 60) for r in (1.0, 1.8)]
    plain, penalized = pipeline.run(requests)
    assert penalized.token_ids == expected
    assert plain.token_ids == reference.greedy(pipeline.folder, PROMPT, 60)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, -0.3), (-1.0, 0.4)])
def test_presence_and_frequency_follow_their_definition(pipeline, presence, frequency):
    sampling = Sampling(presence_penalty=presence, frequency_penalty=frequency, logprobs=0)
    (answer,) = pipeline.run([Request(PROMPT, sampling, 60)])
    output = answer.token_ids
    assert output != reference.greedy(pipeline.folder, PROMPT, 60)
    for n, row in enumerate(reference.logprobs(pipeline.folder, PROMPT, output)):
        assert answer.logprobs[n].logprob == pytest.approx(row[output[n]], abs=1e-3)
        for token, count in Counter(output[:n]).items():
            row[token] -= presence + frequency * count
        assert row.argmax() == output[n]


def test_penalties_that_need_several_calls(tiny):
    folder = tiny("llama", vocab_size=6000, max_position_embeddings=6000)
    prompt = list(range(1000, 6000))
    pipeline = LocalPipeline(folder, kv_cache_tokens=6000, max_num_batched_tokens=512)
    (answer,) = pipeline.run([Request(prompt, Sampling(repetition_penalty=3.0), 12)])
    assert answer.token_ids == reference.greedy(folder, prompt, repetition_penalty=3.0)


def test_a_slot_keeps_nothing_of_its_last_request(pipeline):
    pipeline.restart(replace(pipeline.plans[0].limits, max_num_seqs=1))
    first = Sampling(frequency_penalty=2.0, repetition_penalty=5.0, logit_bias=((7, 100.0),))
    others = [Sampling(repetition_penalty=1.8), Sampling()]
    _, penalized, plain = pipeline.run([Request(PROMPT, own, 30) for own in (first, *others)])
    pipeline.restart()
    assert penalized.token_ids == reference.greedy(
        pipeline.folder, PROMPT, 30, repetition_penalty=1.8
    )
    assert plain.token_ids == reference.greedy(pipeline.folder, PROMPT, 30)


def test_noise_is_uniform_over_positions_and_over_seeds():
    counts = list(range(20_000))
    by_position = sampler.noise([-5] * len(counts), counts)
    by_seed = sampler.noise(counts, [5] * len(counts))
    for draws in (by_position, by_seed):
        assert 0 <= draws.min() <= draws.max() < 1
        assert stats.kstest(draws, "uniform").pvalue > 0.001
        assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("kernels", ["auto", "jax"])
def test_logits_that_are_not_finite_fail_only_their_request(tiny, tmp_path, kernels):
    folder = copy_of(tiny("llama"), tmp_path)
    edit_tensors(
        folder / "model.safetensors", lambda t: t["model.embed_tokens.weight"][0].fill_(np.nan)
    )
    pipeline = LocalPipeline(folder, kernels=kernels, max_num_seqs=2, max_num_batched_tokens=4)
    expected = reference.greedy(tiny("llama"), PROMPT)
    bad, good = pipeline.run([Request([0] * 40, Sampling(1.0), 5), Request(PROMPT, Sampling(), 12)])
    assert (bad.token_ids, bad.error) == ([], sampler.NOT_FINITE)
    assert good.token_ids == expected
    # These get the pages that the bad request left full of NaN.
    pipeline.restart()
    assert pipeline.run([Request(PROMPT, Sampling(), 12)])[0].token_ids == expected


def test_logit_bias_matches_transformers(pipeline):
    plain = reference.greedy(pipeline.folder, PROMPT, 40)
    bias = ((plain[0], -100.0), (plain[5], -1.5), (7, 3.0))
    by_sequence = tuple(((token,), amount) for token, amount in bias)
    expected = reference.greedy(pipeline.folder, PROMPT, 40, sequence_bias=by_sequence)
    (answer,) = pipeline.run([Request(PROMPT, Sampling(logit_bias=bias), 40)])
    assert answer.token_ids == expected != plain


def test_min_tokens_holds_back_the_stop_tokens_for_just_that_long(pipeline):
    urged = Sampling(logit_bias=((7, 100.0),), repetition_penalty=1.2)
    requests = [Request(PROMPT, urged, 40, frozenset([7]), min_tokens=n) for n in (0, 1, 9)]
    expected = reference.greedy(
        pipeline.folder, PROMPT, 9, suppress_tokens=(7,), repetition_penalty=1.2
    )
    answers = pipeline.run(requests)
    assert [answer.token_ids for answer in answers] == [[*expected[:n], 7] for n in (0, 1, 9)]


@pytest.mark.parametrize(("stages", "kernels"), [(1, "jax"), (3, "auto")])
def test_prompt_logprobs_match_transformers_through_cache_hits_and_preemption(
    tiny, stages, kernels
):
    folder = tiny("llama")
    pipeline = LocalPipeline(folder, stages, kernels=kernels)
    prompts = reference.prompts([1, 2, 70, 48, 33])
    pipeline.run([Request(prompts[2], Sampling(), 1)])  # It is in the prefix cache from now on.
    biased = Sampling(logit_bias=((5, -100.0),), repetition_penalty=1.3)
    requests = [Request(prompt, biased, 30, prompt_logprobs=3) for prompt in prompts]
    urgent = Request(reference.prompts([200], seed=1)[0], Sampling(), 2, priority=-1)
    answers = pipeline.run(requests, later={4: urgent})
    assert pipeline.scheduler.preemptions
    for prompt, request, answer in zip(prompts, requests, answers, strict=False):
        options = {"suppress_tokens": (5,), "repetition_penalty": 1.3}
        assert answer.token_ids == reference.greedy(folder, prompt, 30, **options)
        rows = reference.logprobs(folder, prompt[:1], prompt[1:])[: len(prompt) - 1]
        for token, own, row in zip(prompt[1:], request.scores, rows, strict=True):
            assert own.logprob == pytest.approx(row[token], abs=1e-3)
            assert own.top_ids == row.argsort()[:-4:-1].tolist()

"""What transformers computes, which is what we must compute."""

import random
from functools import cache, lru_cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

NEW_TOKENS = 12


def prompts(lengths=(3, 16, 45), vocab=200, seed=0):
    """One is shorter than a page, one fills a page exactly, and one is longer than any window."""
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(length)] for length in lengths]


@lru_cache(maxsize=3)
def _model(folder, dtype):
    # The other implementation of experts takes only round sizes.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    ).eval()


forget_models = _model.cache_clear


@torch.no_grad()
def logprobs(folder, prompt, output, dtype=torch.float32):
    """[len(output), vocab]: the distribution that each token of `output` was drawn from."""
    logits = _model(folder, dtype)(torch.tensor([[*prompt, *output[:-1]]])).logits[0]
    return logits[len(prompt) - 1 :].float().log_softmax(-1).numpy()


@cache
@torch.no_grad()
def _greedy(folder, prompt, count, **options):
    ids = torch.tensor([prompt])
    if "sequence_bias" in options:  # It came as pairs, which can be hashed.
        options["sequence_bias"] = dict(options["sequence_bias"])
    output = _model(folder, torch.float32).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=[],
        pad_token_id=0,
        **options,
    )
    tokens = output[0, len(prompt) :].tolist()
    return tokens, logprobs(folder, prompt, tokens)


def greedy(folder, prompt, count=NEW_TOKENS, **options):
    return _greedy(folder, tuple(prompt), count, **options)[0]


def assert_matches(folder, prompt, token_ids, reported):
    """`reported` has, for each token, its log-probability and the likeliest (id, logprob) pairs."""
    expected, every = _greedy(folder, tuple(prompt), NEW_TOKENS)
    assert len(expected) == NEW_TOKENS
    assert token_ids == expected
    for token, row, (logprob, top) in zip(token_ids, every, reported, strict=True):
        ids, values = zip(*top, strict=True)
        np.testing.assert_allclose(logprob, row[token], atol=1e-3, rtol=0)
        np.testing.assert_allclose(values, row[list(ids)], atol=1e-3, rtol=0)
        np.testing.assert_allclose(values, np.sort(row)[::-1][: len(top)], atol=1e-3, rtol=0)

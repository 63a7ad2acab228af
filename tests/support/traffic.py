"""Requests of every kind at once, which is what could make a ready server compile again."""

import json
import random
import re

from tests.support.clients import concurrently

_PATTERN, _CHOICES = "[a-f]{4}", ["up", "down"]
_GRAMMARS = [
    {},
    {"regex": _PATTERN},
    {},
    {"choice": _CHOICES},
    {"json_schema": {"enum": _CHOICES}},
]


def mixed_jobs(count, vocab_size, long_prompt):
    """Keywords for `generate`. Grammars and scoring take turns, so any few neighbours mix them."""
    rng, jobs = random.Random(0), []
    for seed in range(count):
        length = rng.choice([1, 7, 17, 60]) if seed else long_prompt
        grammar, scored = _GRAMMARS[seed % len(_GRAMMARS)], seed % 3 == 1
        only_scored = scored and not grammar and seed % 2
        job = {
            "prompt": rng.choices(range(vocab_size), k=length),
            "max_tokens": 16 if grammar else 0 if only_scored else rng.randrange(1, 12),
            "temperature": rng.choice([0, 0.8, 1.4]),
            "top_k": rng.choice([None, 30]),
            "top_p": rng.choice([None, 0.9]),
            "repetition_penalty": rng.choice([None, 1.2]),
            "logit_bias": rng.choice([None, {40: 2.0}]),
            "logprobs": rng.choice([None, 3]),
            "prompt_logprobs": rng.choice([0, 2]) if scored else None,
            "priority": rng.randrange(2),
            "seed": seed,
        }
        jobs.append(job | grammar)
    return jobs


def run_together(client, jobs):
    """The results, each of which has been checked to have its scores and to fit its grammar."""
    results = concurrently(lambda job: client.generate(**job), jobs)
    for job, result in zip(jobs, results, strict=True):
        scored = [] if job["prompt_logprobs"] is None else job["prompt"][1:]
        assert [each.token_id for each in result.prompt_logprobs] == scored
        if "regex" in job:
            assert re.fullmatch(_PATTERN, result.text)
        elif "choice" in job:
            assert result.text in _CHOICES
        elif "json_schema" in job:
            assert json.loads(result.text) in _CHOICES
    return results

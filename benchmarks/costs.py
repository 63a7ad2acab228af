"""Measures what sampling, a large KV pool, a long context and a long prompt cost a real model.

.venv/bin/python benchmarks/costs.py [sampling] [sizes] [prefix] [long_prompt]
"""

import itertools
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download
from servers import SMOLLM, serving
from workloads import WARM_UP, WORKLOADS, Workload, fresh_prompt, tokens_per_second


def sampling() -> dict[str, object]:
    """The time that 32 clients take, over that of greedy ones."""
    load, sampled = WORKLOADS["32 clients"], {"temperature": 1, "top_p": 0.9}
    with serving(SMOLLM) as server:
        tokens_per_second(server.url, SMOLLM, WARM_UP)
        rates = [
            [tokens_per_second(server.url, SMOLLM, load, **options) for options in ({}, sampled)]
            for _ in range(5)
        ]
    return {"top_p_over_greedy": round(median(greedy / other for greedy, other in rates), 3)}


def sizes() -> dict[str, object]:
    """The time that the same work takes on a large server, over that on a small one."""
    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_text())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": 2**17})
        )
        flags = "--load-format dummy --max-model-len {} --kv-cache-tokens {}"
        urls = [
            stack.enter_context(serving(folder, *flags.format(*size).split())).url
            for size in ((256, 4096), (2**17, 2**18))
        ]
        report = {}
        for load in (Workload(1, 1, new_tokens=64), Workload(32, 32, 8, 32)):
            rates = [[tokens_per_second(url, folder, load) for url in urls] for _ in range(9)]
            report[f"{load.clients} client(s)"] = round(median(a / b for a, b in rates), 3)
    return report


def prefix() -> dict[str, object]:
    """Seconds to the first token, with 2,000 tokens that are new or cached, and 16 that are new."""
    with serving(SMOLLM) as server:

        def first_token_s(stem: list[int]) -> float:
            began = time.perf_counter()
            server.client.generate(stem + fresh_prompt(16), max_tokens=1)
            return time.perf_counter() - began

        stems = [fresh_prompt(2000) for _ in range(3)]
        rounds = [(first_token_s(stem), first_token_s(stem)) for stem in stems]
    miss_s, hit_s = map(median, zip(*rounds, strict=True))
    return {"miss_s": round(miss_s, 3), "hit_s": round(hit_s, 3), "ratio": round(miss_s / hit_s)}


def long_prompt() -> dict[str, object]:
    """A stream's gaps, in milliseconds, before and while a prompt of 4,000 tokens is read."""
    with serving(SMOLLM) as server, ThreadPoolExecutor(1) as other:
        arrivals, reading = [], None
        for _ in server.client.stream(fresh_prompt(32), max_tokens=4000, ignore_eos=True):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 50:
                reading = other.submit(server.client.generate, fresh_prompt(4000), max_tokens=1)
            elif reading and reading.done():
                reading.result()
                break
    gaps = [round(1000 * (later - earlier)) for earlier, later in itertools.pairwise(arrivals)]
    return {
        "median_alone": median(gaps[:49]),
        "median_beside": median(gaps[49:]),
        "longest_beside": max(gaps[49:]),
        "prompt_s": round(arrivals[-1] - arrivals[49], 1),
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sampling, sizes, prefix, long_prompt)}
    print(json.dumps({name: parts[name]() for name in sys.argv[1:] or parts}, indent=2))

"""A user's program that uses `LLM` from a running event loop. It prints what it found, as JSON."""

import asyncio
import contextlib
import dataclasses
import io
import json
import os
import signal
import sys
import threading

import psutil

from orchestrator.api import LLM, SamplingParams

model, prompts = sys.argv[1], json.loads(sys.argv[2])
BY_IDS = [{"prompt_token_ids": prompt} for prompt in prompts]
FLAGS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_tokens": 1024}
found = {}


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def kill_a_worker_soon(llm):
    def kill():
        while not any(len(r.token_ids) > r.prompt_len + 20 for r in router.open_requests):
            threading.Event().wait(0.01)
        workers = psutil.Process().children(recursive=True)
        next(each for each in workers if "ray::Worker" in " ".join(each.cmdline())).kill()

    router = llm._generator.router
    threading.Thread(target=kill).start()


def interrupt(llm):
    """Presses Ctrl-C during a long call. Returns the requests that are open a moment later."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As a notebook's kernel has it.
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        llm.generate(BY_IDS * 1000, SamplingParams(max_tokens=100, ignore_eos=True))
    except KeyboardInterrupt:
        llm.generate("Hi")
        return len(llm._generator.router.open_requests)


async def notebook_cell():
    with LLM(model, pipeline_parallel_size=2, max_queued_requests=2, **FLAGS) as llm:
        greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=5, prompt_logprobs=0)
        found["greedy"] = llm.generate(BY_IDS, dataclasses.replace(greedy, ignore_eos=True))
        found["text"] = llm.generate("Hello there")
        found["chat"] = llm.chat([{"role": "user", "content": "Hi"}], greedy)
        each = [SamplingParams(n=3, seed=5), SamplingParams(seed=7)]
        found["seeded"] = llm.generate([BY_IDS[0]] * 2, each)
        fixed = {"choice": ["one, two"]}
        found["stopped"] = llm.generate("Hi", SamplingParams(stop=",", structured_outputs=fixed))
        found["nothing"] = llm.generate([])
        found["refusals"] = [
            refusal(llm.generate, ["fine", {"prompt_token_ids": [10**6]}]),
            refusal(llm.generate, ["one", "two"], [greedy]),
            refusal(llm.generate, [[1, 2]]),
            refusal(llm.generate, "Hi", lora_request="nobody"),
            refusal(LLM, model),
        ]
        found["ports"] = [
            c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"
        ]

        long = SamplingParams(seed=1, max_tokens=150, ignore_eos=True, repetition_penalty=1.2)
        mistaken = threading.Thread(target=llm.generate, args=[["one", "two"], []])
        with contextlib.redirect_stderr(io.StringIO()):  # Nobody catches its error.
            mistaken.start()
            mistaken.join()
        found["interrupted"] = interrupt(llm)
        found["calm"] = llm.generate(BY_IDS, long)
        kill_a_worker_soon(llm)
        found["struck"] = llm.generate(BY_IDS, long)
    found["left"] = [
        child.name()
        for child in psutil.Process().children(recursive=True)
        if "python" not in child.name()
    ]
    found["refusals"].append(refusal(llm.generate, "Hi"))


asyncio.run(notebook_cell())
if sys.argv[3:] == ["again"]:
    unclosed = LLM(model, **FLAGS)
    found["again"] = unclosed.generate(
        BY_IDS, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    )
print(json.dumps(found, default=dataclasses.asdict))

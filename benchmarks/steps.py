"""Measures what a decode step costs the hosts, apart from the device, at two lengths of context.

256 requests with penalties decode together. The scheduler, the messages and the runner are the real
ones, and the compiled programs are replaced by ones that return at once.
"""

import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import jax
import msgspec
import numpy as np

from orchestrator.config.settings import Settings
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import plan_on
from orchestrator.scheduling.batch_builder import SchedulerConfig
from orchestrator.scheduling.request import Request
from orchestrator.scheduling.scheduler import Scheduler
from workers.kernels.batch import Samples
from workers.loading.device_arrays import stage_mesh
from workers.messages.startup import StagePlan
from workers.messages.steps import Sampling, Step, StepResult
from workers.runtime.runner import StageRunner
from workers.runtime.stage import Stage
from workers.runtime.transport.links import encode

REQUESTS, VOCABULARY, CONTEXTS, STEPS, TARGET = 256, 49_152, (512, 8000), 320, 1.2
CONFIG = {"architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": 2}
CONFIG |= {"intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
CONFIG |= {"max_position_embeddings": 16_384}


def make_plan() -> StagePlan:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        sizes: Any = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 1 << 16}
        settings = Settings(load_format="dummy", kv_cache_tokens=REQUESTS * 8704, **sizes)
        model = inspect_model(folder, settings)
    return plan_on(model, settings, Hardware("cpu", "cpu", 16 << 30)).stages[0]


def stepper(plan: StagePlan, context: int) -> Callable[[], dict[str, float]]:
    """Prefills the requests, and returns a function that runs and measures one step."""
    programs = Stage(plan, stage_mesh(jax.devices()[:1]), "jax").programs
    runner, calls = StageRunner(programs, dict.fromkeys(programs.head_keys)), Counter()
    hidden, logits = jax.numpy.zeros(1), np.zeros((0, VOCABULARY))
    results: dict[str, Callable[[], Any]] = {
        "layers": lambda: ({"hidden": hidden}, None),
        "sample": lambda: Samples(np.random.randint(VOCABULARY, size=REQUESTS), *[None] * 3),
    }
    for lower, size in programs.every():

        def program(*_: object, name: str = lower.__name__) -> Any:
            calls[name] += 1
            return results.get(name, lambda: logits)()

        runner._compiled[lower.__name__, size] = program

    scheduler = Scheduler(plan.limits, SchedulerConfig(), prefix_caching=True)
    sampling = Sampling(0.7, repetition_penalty=1.1, frequency_penalty=0.1)
    # Lengths differ, so that every step has some requests that begin a page.
    lengths = (context - number % 16 for number in range(REQUESTS))
    requests = [Request(random.choices(range(VOCABULARY), k=n), sampling, 500) for n in lengths]
    for request in requests:
        scheduler.add(request)

    def step() -> dict[str, float]:
        calls.clear()
        began = time.perf_counter()
        scheduled = scheduler.schedule()
        assert scheduled is not None
        message = encode(scheduled)
        chunks = msgspec.msgpack.decode(message, type=Step).chunks
        outcomes: Any = runner.launch(runner.prepare(chunks), {}).collect()
        scheduler.record(StepResult(scheduled.number, outcomes))
        seconds = time.perf_counter() - began
        return {"bytes": len(message), "ms": 1000 * seconds, "device_calls": calls.total()}

    while not all(request.is_decoding for request in requests):
        step()
    return step


def main() -> None:
    plan = make_plan()
    steppers = [stepper(plan, context) for context in CONTEXTS]
    rounds = [[step() for step in steppers] for _ in range(STEPS)]  # In turn, since speed drifts.
    short, long = (
        {key: round(median(each[key] for each in own), 2) for key in own[0]}
        for own in zip(*rounds, strict=True)
    )
    print(json.dumps(dict(zip(CONTEXTS, (short, long), strict=True))))
    if grown := [key for key in short if long[key] > TARGET * short[key]]:
        raise SystemExit(f"{' and '.join(grown)} grew more than {TARGET} times")


if __name__ == "__main__":
    main()

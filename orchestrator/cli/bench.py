"""`sliceway bench`, a closed loop: each client sends its next request when its last one ends."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter, validators
from rich import box
from rich.table import Table

from orchestrator.cli.flags import Json, Remote
from orchestrator.cli.terminal import print_json, stdout
from sliceway import AsyncClient

_POSITIVE = Parameter(validator=validators.Number(gt=0))
_SUMMARY = (
    "{requests} requests from {clients} clients in {seconds:.2f} s: "
    "{prompt_tokens} prompt tokens, {output_tokens} output tokens\n"
    "Throughput: {output_tokens_per_s} output tokens/s, {total_tokens_per_s} tokens/s in all"
)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Load:
    clients: Annotated[int, _POSITIVE, Parameter(alias="--max-concurrency")] = 8
    """Requests open at once."""
    requests: Annotated[int | None, _POSITIVE, Parameter(alias="--num-prompts")] = None
    """Requests in all. Default: two for each client."""
    prompt_tokens: Annotated[int, _POSITIVE] = 32
    """Tokens in each prompt. They are drawn anew every time, so the prefix cache is no help."""
    max_tokens: Annotated[int, _POSITIVE] = 128
    """Tokens that each request generates; end-of-sequence tokens are ignored."""
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1
    """Matters only above temperature 0."""
    lora: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """An adapter's name. If it is repeated, requests take them in turn; "" is the base model."""


def bench(*, load: Load | None = None, json: Json = False, remote: Remote | None = None) -> None:
    """Measure a server's throughput and latency, with prompts of random tokens."""
    report = asyncio.run(_measure(remote or Remote(), load or Load()))
    if json:
        print_json(report)
    else:
        _show(report)


async def _measure(remote: Remote, load: Load) -> dict[str, Any]:
    count = load.requests or 2 * load.clients
    firsts: list[float] = []
    gaps: list[float] = []
    written = 0
    async with AsyncClient(**remote.keywords(), resume_timeout=0) as client:
        # This connects, and fails with the reason if the server is not ready.
        for name in (names := load.lora or ("",)):
            await client.generate([0], max_tokens=1, lora=name)
        adapters = itertools.cycle(names)
        vocabulary = range((await client.status()).vocab_size)
        prompts = [random.choices(vocabulary, k=load.prompt_tokens) for _ in range(count)]

        async def work() -> None:
            nonlocal written
            while prompts:
                last, is_first = time.perf_counter(), True
                async for chunk in client.stream(
                    prompts.pop(),
                    max_tokens=load.max_tokens,
                    temperature=load.temperature,
                    top_p=load.top_p,
                    ignore_eos=True,
                    lora=next(adapters),
                ):
                    if not (tokens := len(chunk.token_ids)):
                        continue
                    now = time.perf_counter()
                    if is_first:
                        firsts.append(now - last)
                    else:  # As in the server's metric, a chunk's time is spread over its tokens.
                        gaps.extend([(now - last) / tokens] * tokens)
                    last, is_first = now, False
                    written += tokens

        began = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(load.clients)))
        seconds = time.perf_counter() - began

    read = count * load.prompt_tokens
    return {
        "clients": min(load.clients, count),
        "requests": count,
        "prompt_tokens": read,
        "output_tokens": written,
        "seconds": round(seconds, 3),
        "output_tokens_per_s": round(written / seconds, 1),
        "total_tokens_per_s": round((read + written) / seconds, 1),
        "time_to_first_token_ms": _latency_ms(firsts),
        "time_between_tokens_ms": _latency_ms(gaps),  # None if each answer comes in one piece.
    }


def _latency_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p50, p90, p99 = np.percentile(seconds, [50, 90, 99])
    figures = {"mean": np.mean(seconds), "p50": p50, "p90": p90, "p99": p99}
    return {name: round(float(figure) * 1000, 2) for name, figure in figures.items()}


def _show(report: dict[str, Any]) -> None:
    print(_SUMMARY.format_map(report))
    table = Table("ms", "mean", "p50", "p90", "p99", box=box.SIMPLE)
    for name, latency in (
        ("Time to first token", report["time_to_first_token_ms"]),
        ("Time between tokens", report["time_between_tokens_ms"]),
    ):
        if latency is not None:
            table.add_row(name, *(f"{figure:.1f}" for figure in latency.values()))
    stdout.print(table)

"""Compares a server that speculates with one that does not.

    .venv/bin/python benchmarks/speculation.py [--model MODEL] [--draft MODEL] [--tokens N] ...

Both stay up and take turns, request by request. Rates are over wall time, prompts included, and no
prompt is in the prefix cache. It stops if the two ever give different tokens.
"""

import argparse
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from servers import SMOLLM, serving

from sliceway import Client

_CODE = """def summarize(orders):
    total = 0
    count = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        total += price
        count += 1
        if largest is None or price > largest:
            largest = price
    average = total / count if count else 0
    return {"total": total, "count": count, "average": average, "largest": largest}
"""
_TEXT = " ".join((Path(__file__).parent / "prose.txt").read_text().split()[:130])
_TEXT = _TEXT.replace("the ", "teh ", 2)
_EDITS = [
    f"Rename `orders` to `sales` in this function, and give the whole function.\n\n{_CODE}",
    f"Add the line `print(total)` before the return, and give the whole function.\n\n{_CODE}",
    f"Correct the spelling in this text, and give the whole text.\n\n{_TEXT}",
]
_PROSE = [
    "Write a short story about a lighthouse keeper.",
    "Explain how bread rises.",
    "Describe a walk through a city at night.",
]
TASKS = {
    "Copy and edit": (_EDITS, 0.0),
    "Open prose, greedy": (_PROSE, 0.0),
    "Open prose, sampled": (_PROSE, 0.8),
}


def answer(client: Client, prompt: str, clients: int, **options: Any) -> tuple[float, list[Any]]:
    def ask(number: int) -> Any:
        messages = [{"role": "user", "content": prompt}]
        return client.chat(
            messages, seed=number, cache_salt=secrets.token_hex(), **options
        ).token_ids

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        outputs = list(pool.map(ask, range(clients)))
    return time.perf_counter() - began, outputs


def compare(pair: list[Client], task: str, clients: int, rounds: int) -> str:
    (prompts, temperature), before, rates = TASKS[task], pair[1].status().speculation, []
    for _ in range(rounds):
        seconds, tokens = [0.0, 0.0], 0
        for prompt in prompts:
            runs = [
                answer(c, prompt, clients, temperature=temperature, max_tokens=160) for c in pair
            ]
            if runs[0][1] != runs[1][1]:
                raise SystemExit(f"the two servers differ on {prompt!r}")
            seconds = [total + run[0] for total, run in zip(seconds, runs, strict=True)]
            tokens += sum(map(len, runs[0][1]))
        rates.append([tokens / each for each in seconds])
    after = pair[1].status().speculation
    num_drafted = after.draft_tokens - before.draft_tokens
    right = (after.accepted_tokens - before.accepted_tokens) / max(num_drafted, 1)
    off, on = map(median, zip(*rates, strict=True))
    ratio = median(b / a for a, b in rates)
    figures = (
        f"{off:.0f} | {on:.0f} | {ratio:.2f} | {num_drafted / rounds / tokens:.2f} | {right:.0%}"
    )
    return f"| {task} | {clients} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--draft", help="default: n-gram lookup")
    parser.add_argument("--tokens", type=int, default=5)
    parser.add_argument("--stages", default="2")
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--more", default="{}", help="further keys of --speculative-config")
    args = parser.parse_args()
    config = {"model": args.draft or "ngram", "num_speculative_tokens": args.tokens}
    common = (args.model, "-pp", args.stages)
    flag = ("--speculative-config", json.dumps(config | json.loads(args.more)))

    with serving(*common) as plain, serving(*common, *flag) as speculation:
        pair = [plain.client, speculation.client]
        for client in pair:
            answer(client, _PROSE[0], 1, max_tokens=16)
        print(
            "| Task | Clients | Off | On | Ratio | Drafted for each token | Accepted |",
            "|---" * 7 + "|",
            sep="\n",
        )
        for clients in args.clients:
            for task in TASKS:
                print(compare(pair, task, clients, args.rounds), flush=True)


if __name__ == "__main__":
    main()

"""What LoRA adapters cost: a server with four of them against one with none.

    .venv/bin/python benchmarks/adapters.py [--model MODEL] [--rank N] [--rounds N]

The adapters are random, written by PEFT, and change every projection of every layer. Both servers
stay up and take turns. It prints the medians as a Markdown table.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import peft
import torch
from servers import SMOLLM, serving
from transformers import AutoModelForCausalLM
from workloads import Workload, fresh_prompt

from sliceway import Client

NAMES = ["a", "b", "c", "d"]
WORKLOADS = {
    "1 client": Workload(1, 1, new_tokens=64),
    "4 clients": Workload(4, 4, new_tokens=64),
    "8 clients": Workload(8, 8, new_tokens=64),
    "32 clients": Workload(32, 32, new_tokens=64),
    "Prefill": Workload(4, 4, prompt_tokens=256, new_tokens=1),
}


def write_adapters(model: str, rank: int, folder: str) -> None:
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name in NAMES:
        for key, parameter in adapted.named_parameters():
            if "lora_" in key:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(f"{folder}/{name}")


def rate(client: Client, load: Workload, names: list[str] | list[None]) -> float:
    def ask(number: int) -> None:
        job = {"max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True}
        client.generate(fresh_prompt(load.prompt_tokens), lora=names[number % len(names)], **job)

    began = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        list(pool.map(ask, range(load.requests)))
    return load.counted_tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--stages", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    common = (args.model, "-pp", args.stages)

    with tempfile.TemporaryDirectory() as folder:
        write_adapters(args.model, args.rank, folder)
        flags = ["--max-lora-rank", str(args.rank), "--lora-modules"]
        flags += [f"{name}={folder}/{name}" for name in NAMES]
        with serving(*common) as plain, serving(*common, *flags) as adapted:
            cases = [(plain.client, [None]), (adapted.client, [None]), (adapted.client, NAMES)]
            for client, names in cases:
                rate(client, Workload(4, 4, new_tokens=4), names)
            print(
                "| Workload | No slots | Slots unused | Four adapters |", "|---" * 4 + "|", sep="\n"
            )
            for title, load in WORKLOADS.items():
                rounds = [[rate(c, load, n) for c, n in cases] for _ in range(args.rounds)]
                idle, busy = (median(each[n] / each[0] for each in rounds) for n in (1, 2))
                base = median(each[0] for each in rounds)
                print(f"| {title} | {base:,.0f} | {idle:.2f} | {busy:.2f} |", flush=True)


if __name__ == "__main__":
    main()

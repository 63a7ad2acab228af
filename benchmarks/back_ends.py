"""Compares vLLM's code for a model with our own, server to server.

    .venv-vllm/bin/python benchmarks/back_ends.py [--model MODEL] [--rounds N]

Both servers stay up and take turns, so that drift in the machine's speed hits them alike.
"""

import argparse
from statistics import median

from against_jax import WORKLOADS, measure
from servers import SMOLLM, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Workload | vLLM's | Ours | Ratio |\n|---|---|---|---|")
    with serving(args.model, "--model-impl", "vllm") as vllm, serving(args.model) as flax:
        for name, workload in WORKLOADS.items():
            rounds = [
                [measure(server.client.address, *workload) for server in (vllm, flax)]
                for _ in range(args.rounds)
            ]
            theirs, ours = (median(rates) for rates in zip(*rounds, strict=True))
            ratio = median(a / b for a, b in rounds)
            print(f"| {name} | {theirs:,.0f} | {ours:,.0f} | {ratio:.2f} |", flush=True)
        print(f"| Seconds to start | {vllm.start_seconds:.0f} | {flax.start_seconds:.0f} | |")


if __name__ == "__main__":
    main()

"""Compares the CPU kernels with plain JAX, server to server, and times a warm start.

    .venv/bin/python benchmarks/against_jax.py [--model MODEL] [--stages N] [--rounds N]

Both servers stay up and take turns under `sliceway bench`, so that drift in the machine's speed
hits them alike. It prints the medians as a Markdown table.
"""

import argparse
import json
import subprocess
from statistics import median

from servers import SLICEWAY, SMOLLM, serving

# The flags of `sliceway bench`, and the figure of its report that counts.
WORKLOADS = {
    "1 client": ("--clients 1 --requests 2", "output_tokens_per_s"),
    "8 clients": ("--clients 8 --requests 8", "output_tokens_per_s"),
    "32 clients": ("--clients 32 --requests 32", "output_tokens_per_s"),
    "Prefill": (
        "--clients 1 --requests 4 --prompt-tokens 512 --max-tokens 1",
        "total_tokens_per_s",
    ),
}


def measure(address: str, flags: str, figure: str) -> float:
    command = [SLICEWAY, "bench", "--server", address, "--json", *flags.split()]
    return float(json.loads(subprocess.check_output(command, timeout=600))[figure])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--stages", default="1")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    common = (args.model, "-pp", args.stages)

    starts = []
    for _ in range(1 + args.rounds):  # The first fills the caches.
        with serving(*common) as server:
            starts.append(server.start_seconds)

    lines = ["| Workload | CPU kernels | Plain JAX | Ratio |", "|---|---|---|---|"]
    with serving(*common) as fast, serving(*common, "--kernels", "jax") as plain:
        addresses = (fast.client.address, plain.client.address)
        for name, workload in WORKLOADS.items():
            rounds = [[measure(at, *workload) for at in addresses] for _ in range(args.rounds)]
            ours, theirs = (median(rates) for rates in zip(*rounds, strict=True))
            ratio = median(a / b for a, b in rounds)
            lines.append(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ratio:.1f} |")
    print(*lines, f"\nWarm start: {median(starts[1:]):.1f} s", sep="\n")


if __name__ == "__main__":
    main()

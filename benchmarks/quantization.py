"""What 8 bits cost in perplexity, and what they gain in speed.

    .venv/bin/python benchmarks/quantization.py [--model MODEL] [--rounds N] [--text FILE]

Each setting gets a server, which takes turns with one in bf16, so that drift in the machine's speed
hits them alike. Perplexity is over the whole text as one prompt. The default text was written for
this purpose by a language model, so that no model has it by heart.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean, median

from against_jax import WORKLOADS, measure
from servers import serving

from sliceway import Client

SETTINGS = [
    "--quantization int8",
    "--quantization fp8",
    "--quantization int8_w8a8",
    "--quantization fp8_w8a8",
    "--kv-cache-dtype fp8",
]
TIMED = ("1 client", "8 clients", "Prefill")


def perplexity(client: Client, text: str) -> float:
    scores = client.generate(text, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    return math.exp(-fmean(score.logprob for score in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--only", choices=SETTINGS, action="append")
    args = parser.parse_args()
    text = args.text.read_text()

    with serving(args.model) as wide:
        base = perplexity(wide.client, text)
        print("| Setting | Perplexity | Change |", " | ".join(TIMED), "|")
        print("|---" * (3 + len(TIMED)) + f"|\n| bf16 | {base:.3f} |")
        for setting in args.only or SETTINGS:
            with serving(args.model, *setting.split()) as narrow:
                own = perplexity(narrow.client, text)
                cells = [f"`{setting}`", f"{own:.3f}", f"{own / base - 1:+.2%}"]
                for name in TIMED if args.rounds else ():
                    rounds = [
                        [measure(each.client.address, *WORKLOADS[name]) for each in (narrow, wide)]
                        for _ in range(args.rounds)
                    ]
                    ours, theirs = (median(rates) for rates in zip(*rounds, strict=True))
                    ratio = median(a / b for a, b in rounds)
                    cells.append(f"{ratio:.2f} ({ours:.0f} / {theirs:.0f})")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

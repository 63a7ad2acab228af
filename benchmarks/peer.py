"""Compares Sliceway with another OpenAI-compatible server of the same model on this machine.

    .venv/bin/python benchmarks/peer.py URL [URL ...] [--model MODEL] [--plot FILE.svg]

The first URL is met with one stage, the second with two, and so on. The servers take turns, so that
drift in the machine's speed hits them alike. It prints the medians as a Markdown table.
"""

import argparse
from statistics import median
from typing import NamedTuple

from roofline import bound, measure_machine
from servers import SMOLLM, serving
from workloads import WARM_UP, WORKLOADS, tokens_per_second


class Result(NamedTuple):
    ours: float
    theirs: float
    ratio: float


def compare(model: str, stages: int, peer: str, rounds: int) -> dict[str, Result]:
    results = {}
    with serving(model, "-pp", str(stages)) as server:
        urls = (server.url, peer.rstrip("/").removesuffix("/v1"))
        for url in urls:
            tokens_per_second(url, model, WARM_UP)
        for name, load in WORKLOADS.items():
            rates = [[tokens_per_second(url, model, load) for url in urls] for _ in range(rounds)]
            ours, theirs = map(median, zip(*rates, strict=True))
            results[name] = Result(ours, theirs, median(a / b for a, b in rates))
    return results


def plot(tables: list[dict[str, Result]], bounds: list[float], peer: str, path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(tables), 3.2), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    places = range(len(WORKLOADS))
    for stages, (panel, table) in enumerate(zip(panels, tables, strict=True), 1):
        for column, (label, colour) in enumerate([("Sliceway", "#1f6feb"), (peer, "#9aa4b2")]):
            rates = [result[column] for result in table.values()]
            centres = [place + 0.4 * column - 0.2 for place in places]
            bars = panel.bar(centres, rates, 0.38, label=label, color=colour)
            panel.bar_label(bars, fmt="%.0f", label_type="center", color="white", fontsize=8)
        ends = ([place + side for place in places] for side in (-0.4, 0.4))
        panel.hlines(bounds, *ends, colors="black", linestyles="dotted", label="Roofline")
        panel.set_xticks(places, WORKLOADS)
        panel.set_title(f"{stages} stage{'s' * (stages > 1)}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tokens a second")
    panels[0].legend(frameon=False, loc="upper left")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-name", default="Peer")
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    args = parser.parse_args()
    if args.plot:
        import matplotlib  # noqa: F401  (fails now, and not after the measurements)

    machine = measure_machine()
    bounds = [bound(args.model, load, machine) for load in WORKLOADS.values()]
    tables = [compare(args.model, n, url, args.rounds) for n, url in enumerate(args.urls, 1)]
    print(f"| Stages | Workload | Sliceway | {args.peer_name} | Ratio | Share of the roofline |")
    print("|---|---|---|---|---|---|")
    for stages, table in enumerate(tables, 1):
        for (name, (ours, theirs, ratio)), most in zip(table.items(), bounds, strict=True):
            figures = f"{ours:,.0f} | {theirs:,.0f} | {ratio:.2f} | {ours / most:.0%}"
            print(f"| {stages} | {name} | {figures} |")
    print(f"\nRoofline: {machine.bytes_per_s / 1e9:.0f} GB/s, {machine.flops / 1e9:.0f} GFLOP/s")
    if args.plot:
        plot(tables, bounds, args.peer_name, args.plot)


if __name__ == "__main__":
    main()

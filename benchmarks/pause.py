"""Measures the pause that a stream sees when its worker is killed, beside a warm start.

.venv/bin/python benchmarks/pause.py [--model MODEL] [--rounds N]
"""

import argparse
import os
import signal
import time
from itertools import pairwise
from statistics import median

from servers import SMOLLM, await_status, serving

from sliceway import Client


def pause(client: Client) -> float:
    """The longest gap in a stream whose first stage is killed at its 32nd chunk."""
    status = await_status(client, lambda status: status.state == "ready")
    # An idle server sends a new prompt to its lowest-numbered replica.
    victim, recoveries = status.workers[0], status.recoveries
    times = []
    for _ in client.stream([5 + recoveries] * 32, max_tokens=64, ignore_eos=True):
        times.append(time.monotonic())
        if len(times) == 32:
            os.kill(victim.pid, signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with serving(args.model, "-pp", "2"):
        pass  # This fills the caches.
    with serving(args.model, "-pp", "2") as server:
        reload = median(pause(server.client) for _ in range(args.rounds))
        print(
            f"Warm start: {server.start_seconds:.1f} s\nPause while a stage reloads: {reload:.1f} s"
        )
    with serving(args.model, "-pp", "2", "-dp", "2") as server:
        move = median(pause(server.client) for _ in range(args.rounds))
        print(f"Pause with a second replica: {move:.2f} s")


if __name__ == "__main__":
    main()

"""Kills and freezes workers at random under steady load, and checks that no stream notices.

    .venv/bin/python benchmarks/chaos.py [--faults N] [--seed N] [--model MODEL] [serve flags]

Every stream must give the tokens of an undisturbed run, and every page must come back. The workers
have to be on this machine. Under in_namespaces.sh, with a spare node, --partitions also cuts the
routes between them. It prints its findings as JSON, and exits with 1 if a check failed.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import psutil
from servers import SMOLLM, Server, await_status, serving

from sliceway import Client, SlicewayError, Status

STREAMS = 16
MOST_GROWTH_MIB = 20  # Of the controller, from the end of the first fifth of the faults.


def generate(client: Client, job: int) -> list[int]:
    """Greedy for even jobs and sampled for odd ones."""
    prompt = random.Random(job).choices(range(3, 200), k=5 + 3 * job)
    chunks = client.stream(prompt, max_tokens=96, temperature=job % 2, seed=job, ignore_eos=True)
    return [token for chunk in chunks for token in chunk.token_ids]


def keep_streaming(
    client: Client, job: int, expected: list[int], over: threading.Event
) -> list[str]:
    endings = []
    while not over.is_set():
        try:
            endings.append("same" if generate(client, job) == expected else "different")
        except SlicewayError as error:
            return [*endings, f"failed: {error}"]
    return endings


def inflict(server: Server, rng: random.Random, faults: list[str]) -> list[float]:
    """Returns the controller's memory after each recovery, in MiB."""
    client, memory, struck = server.client, [], set[int]()
    for fault in faults:
        time.sleep(rng.uniform(0.2, 1.5))
        if fault == "partition":
            partition(client, rng, struck)
        else:
            strike(client, rng, struck, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            if rng.random() < 0.15:
                continue  # The next fault comes before the server has recovered from this one.
        await_ready(client, struck)
        memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
    await_ready(client, struck)
    return memory


def strike(client: Client, rng: random.Random, struck: set[int], number: signal.Signals) -> None:
    def victims(status: Status) -> list[int]:
        return [worker.pid for worker in status.workers if worker.pid not in struck]

    victim = rng.choice(victims(await_status(client, lambda status: bool(victims(status)))))
    struck.add(victim)
    os.kill(victim, number)


def partition(client: Client, rng: random.Random, struck: set[int]) -> None:
    """Cuts the route between two neighbours until the server has found a way round it."""
    before = await_ready(client, struck)
    sender, receiver = rng.choice(list(pairwise(worker.address for worker in before.workers)))
    route = ["ip", "-n", sender, "route"]
    subprocess.run([*route, "add", "blackhole", receiver], check=True, timeout=10)
    await_status(client, lambda status: status.recoveries > before.recoveries)
    subprocess.run([*route, "delete", "blackhole", receiver], check=True, timeout=10)


def await_ready(client: Client, struck: set[int]) -> Status:
    return await_status(
        client,
        lambda status: status.state == "ready" and not struck & {w.pid for w in status.workers},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--partitions", action="store_true")
    args, flags = parser.parse_known_args()
    rng = random.Random(args.seed)
    kinds = ["kill", "freeze", "kill", *["partition"] * args.partitions]
    faults = [kinds[n % len(kinds)] for n in range(args.faults)]
    rng.shuffle(faults)

    with serving(args.model, *flags) as server, ThreadPoolExecutor(STREAMS) as pool:
        client, over = server.client, threading.Event()
        expected = list(pool.map(partial(generate, client), range(STREAMS)))
        loads = [pool.submit(keep_streaming, client, n, expected[n], over) for n in range(STREAMS)]
        try:
            memory = inflict(server, rng, faults)
        finally:
            over.set()
        endings = Counter(ending for load in loads for ending in load.result())
        status = client.status()

    early = memory[len(memory) // 5]
    report = {
        "faults": Counter(faults),
        "recoveries": status.recoveries,
        "streams": endings,
        "pages_lost": status.kv.total_pages - status.kv.free_pages - status.kv.cached_pages,
        "controller_mib": [round(early), round(memory[-1])],
    }
    print(json.dumps(report))
    flat = memory[-1] - early <= MOST_GROWTH_MIB
    sys.exit(0 if set(endings) == {"same"} and not report["pages_lost"] and flat else 1)


if __name__ == "__main__":
    main()

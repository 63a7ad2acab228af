"""Measures what heavy requests do to a running stream, a small request and the server's memory.

stalls.py [WORDS]: only the requests with those words in their names.
"""

import itertools
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from heavy_requests import HEAVY_REQUESTS, added_memory, send
from servers import SMOLLM, Server, serving

NOTHING = "nothing"
_TARGET_MS, _TARGET_MB = 250, 300


def send_by_name(name: str, http_port: int, grpc_port: int) -> dict[str, Any]:
    """In a process of its own, so that making the request does not hold up the stream's reader."""
    if name == NOTHING:
        time.sleep(2)
        return {}
    heavy = HEAVY_REQUESTS[name]()
    began = time.perf_counter()
    replies = send(heavy, http_port, grpc_port)
    seconds = time.perf_counter() - began
    time.sleep(max(1 - seconds, 0))
    return {"status": replies[0][0], "answered_s": round(seconds, 2)}


def measure(server: Server, senders: ProcessPoolExecutor, name: str) -> dict[str, Any]:
    def small_request_s() -> float:
        """The longest wait for a short text to be tokenized meanwhile."""
        longest = 0.0
        while not sending.done():
            began = time.perf_counter()
            server.client.tokenize("Hello there")
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.1)
        return longest

    with added_memory(server.pid) as added, ThreadPoolExecutor(1) as thread:
        stream = iter(server.client.stream("Hi", max_tokens=8000, ignore_eos=True))
        arrivals = [time.perf_counter() for _ in itertools.islice(stream, 5)]
        sending = senders.submit(send_by_name, name, server.http_port, server.grpc_port)
        small = thread.submit(small_request_s)
        for _ in stream:
            arrivals.append(time.perf_counter())
            if sending.done():
                break
        del stream
    gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return sending.result() | {
        "longest_gap_ms": round(1000 * gap),
        "small_request_ms": round(1000 * small.result()),
        "peak_mb": round(added.peak_mb),
        "kept_mb": round(added.kept_mb),
    }


def main() -> None:
    names = [name for name in (NOTHING, *HEAVY_REQUESTS) if " ".join(sys.argv[1:]) in name]
    missed = []
    # Few sequences, or the steps of 1,024 choices would hide what the controller adds to a gap.
    with (
        serving(SMOLLM, "--max-num-seqs", "8") as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as senders,
    ):
        senders.submit(time.sleep, 0).result()
        server.client.generate("Hi", regex="a")  # The first grammar starts their root process.
        for name in names:
            row = measure(server, senders, name)
            print(json.dumps({"request": name} | row), flush=True)
            if row["longest_gap_ms"] > _TARGET_MS or row["peak_mb"] > _TARGET_MB:
                missed.append(name)
    if missed:
        raise SystemExit(f"over {_TARGET_MS} ms or {_TARGET_MB} MB: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

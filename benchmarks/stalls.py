"""Measures whether heavy requests hold up a running stream, and how soon they are answered."""

import http.client
import itertools
import json
import subprocess
import sys
import time
from contextlib import closing
from typing import Any

from servers import SMOLLM, serving


def heavy_requests() -> dict[str, dict[str, Any]]:
    wide = {"properties": {f"p{n}": {"type": "string"} for n in range(5000)}}
    chain = {f"{n:x}": {"$ref": f"#/$defs/{n + 1:x}"} for n in range(8500)} | {f"{8500:x}": {}}
    turns = [{"role": "user", "content": "Hello there"}] * 16_000
    return {
        "nothing": {},
        "15 MB of text": {"prompt": "many words " * 1_400_000},
        "2 million token ids": {"prompt": [1234] * 2_000_000},
        "16,000 messages": {"messages": turns},
        "a body over the limit": {"prompt": "x" * 2**24},
        "a schema of 5,000 properties": {"prompt": "Hi", "guided_json": wide},
        "a chain of 8,500 references": {
            "prompt": "Hi",
            "guided_json": {"$defs": chain, "$ref": "#/$defs/0"},
        },
    }


def send(port: int, name: str) -> None:
    """In a process of its own, so that making the request does not hold up the stream's reader."""
    job = heavy_requests()[name]
    body = json.dumps(job | {"max_tokens": 4})
    print(flush=True)
    sys.stdin.readline()
    began, status = time.perf_counter(), 0
    if job:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", f"/v1/{'chat/' * ('messages' in job)}completions", body)
            status = connection.getresponse().status
    seconds = time.perf_counter() - began
    time.sleep(max(1 - seconds, 0))
    print(json.dumps({"status": status, "answered_s": round(seconds, 2)}))


def main() -> None:
    report = {}
    with serving(SMOLLM) as server:
        for name in heavy_requests():
            command = [sys.executable, __file__, str(server.http_port), name]
            pipe = subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as sender:
                assert sender.stdin and sender.stdout
                sender.stdout.readline()
                arrivals = []
                for _ in server.client.stream("Hi", max_tokens=4000, ignore_eos=True):
                    arrivals.append(time.perf_counter())
                    if len(arrivals) == 5:
                        sender.stdin.close()
                    if sender.poll() is not None:
                        break
                gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
                report[name] = json.load(sender.stdout) | {"longest_gap_ms": round(1000 * gap)}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    if sys.argv[1:]:
        send(int(sys.argv[1]), sys.argv[2])
    else:
        main()

"""Requests that cost a server much, and a way to see what memory they take. Tests use them too."""

import http.client
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from sliceway.v1 import inference_pb2 as pb

_CONTINUATION_BYTE = 218  # In SmolLM2's vocabulary.


class Heavy(NamedTuple):
    path: str  # Of an HTTP route or a gRPC method.
    bodies: list[bytes]  # They are sent at once.


def _http(*jobs: dict[str, Any]) -> Heavy:
    chat = "messages" in jobs[0]
    usual = {"max_tokens": 4} if chat else {"max_tokens": 4, "prompt": "Hi"}
    bodies = [json.dumps(usual | job, separators=(",", ":")).encode() for job in jobs]
    return Heavy("/v1/chat/completions" if chat else "/v1/completions", bodies)


def _grpc(prompt: bytes) -> Heavy:
    """`prompt` is a `Prompt` as it is on the wire, since building some of them takes gigabytes."""
    return Heavy(
        "/sliceway.v1.InferenceService/Generate", [_field(pb.GenerateRequest, "prompt", prompt)]
    )


def _field(kind: Any, name: str, content: bytes) -> bytes:
    """Text and messages are written alike, apart from the tag in the first byte."""
    tag = kind.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    return bytes([tag]) + pb.ProfileResponse(data=content).SerializeToString()[1:]


def _chain(length: int) -> dict[str, Any]:
    links = {f"{n:x}": {"$ref": f"#/$defs/{n + 1:x}"} for n in range(length)}
    return {"$defs": links | {f"{length:x}": {}}, "$ref": "#/$defs/0"}


def _near_stops(**job: Any) -> Heavy:
    """The output is forced to be dashes, and each stop string is dashes but for its end."""
    stops = [f"{n:->1020}-x--" for n in range(256)]
    return _http({"stop": stops, "logit_bias": {29: 100}} | job)


_TURN = {"role": "user", "content": "Hello there"}

HEAVY_REQUESTS: dict[str, Callable[[], Heavy]] = {
    "15 MB of words": lambda: _http({"prompt": "many words " * 1_400_000}),
    "15 million spaces": lambda: _http({"prompt": " " * 15_000_000}),
    "15 million dashes": lambda: _http({"prompt": "-" * 15_000_000}),
    "twelve prompts of 1.5 million spaces": lambda: _http(*[{"prompt": " " * 1_500_000}] * 12),
    "a message of 15 MB with an emoji": lambda: _http(
        {"messages": [{"role": "user", "content": "🦜" + "many words " * 1_400_000}]}
    ),
    "a message of 8 MB with an emoji": lambda: _http(
        {"messages": [{"role": "user", "content": "🦜" + "many words " * 750_000}]}
    ),
    "2 million token ids": lambda: _http({"prompt": [1234] * 2_000_000}),
    "16 million token ids over gRPC": lambda: _grpc(
        _field(pb.Prompt, "token_ids", _field(pb.TokenIds, "ids", b"\x01" * 16_000_000))
    ),
    "16,000 messages": lambda: _http({"messages": [_TURN] * 16_000}),
    "a million empty messages": lambda: _http({"messages": [{}] * 1_000_000}),
    "8 million empty messages over gRPC": lambda: _grpc(
        _field(pb.Prompt, "chat", pb.Chat(messages=[{}]).SerializeToString() * 8_000_000)
    ),
    "a body over the limit": lambda: _http({"prompt": "x" * 2**24}),
    "a schema of 5,000 properties": lambda: _http(
        {"guided_json": {"properties": {f"p{n}": {"type": "string"} for n in range(5000)}}}
    ),
    "a chain of 8,500 references": lambda: _http({"guided_json": _chain(8500)}),
    "a regex of 100,000 a?": lambda: _http({"guided_regex": "a?" * 100_000}),
    "four regexes of 20,000 a?": lambda: _http(
        *({"guided_regex": f"{letter}?" * 20_000} for letter in "abcd")
    ),
    "256 stop strings that nearly match": lambda: _near_stops(max_tokens=1100),
    "those, with 8 prompts and n of 128": lambda: _near_stops(
        prompt=["Hi"] * 8, n=128, max_tokens=1
    ),
    "bytes that never form a character": lambda: _http(
        {"logit_bias": {_CONTINUATION_BYTE: 100}, "max_tokens": 1100}
    ),
}


def send(heavy: Heavy, http_port: int, grpc_port: int) -> list[tuple[str, str]]:
    """For each body: the HTTP status or the name of the gRPC code, and the reply or the error."""

    def over_http(body: bytes) -> tuple[str, str]:
        with closing(http.client.HTTPConnection("127.0.0.1", http_port, timeout=300)) as connection:
            connection.request("POST", heavy.path, body)
            reply = connection.getresponse()
            return str(reply.status), reply.read().decode()

    def over_grpc(body: bytes) -> tuple[str, str]:
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
            try:
                channel.unary_unary(heavy.path)(body, timeout=300)
            except grpc.RpcError as error:
                return error.code().name, error.details()
        return "OK", ""

    with ThreadPoolExecutor(len(heavy.bodies)) as threads:
        one = over_http if heavy.path.startswith("/v1/") else over_grpc
        return list(threads.map(one, heavy.bodies))


@dataclass
class AddedMemory:
    peak_mb: float = 0
    kept_mb: float = 0


def grammar_processes(controller: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in controller.children():
        with suppress(psutil.Error):
            if "grammars.matching" in " ".join(child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


@contextmanager
def added_memory(pid: int) -> Iterator[AddedMemory]:
    """Of a controller, whose peak the kernel records, and its grammars' processes, by polling."""
    controller, added, done = psutil.Process(pid), AddedMemory(), threading.Event()

    def of_grammars() -> int:
        total = 0
        for process in grammar_processes(controller):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def poll() -> int:
        most = 0
        while not done.wait(0.05):
            most = max(most, of_grammars())
        return most

    own_before, grammars_before = controller.memory_info().rss, of_grammars()
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets VmHWM.
    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(poll)
        try:
            yield added
        finally:
            done.set()
    own_peak = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    added.peak_mb = (own_peak - own_before + max(polling.result() - grammars_before, 0)) / 1e6
    kept = controller.memory_info().rss + of_grammars() - own_before - grammars_before
    added.kept_mb = kept / 1e6

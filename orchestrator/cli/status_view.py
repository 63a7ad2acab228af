"""Prints a server's status."""

import json
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from orchestrator.config.settings import RANDOM_WEIGHTS
from orchestrator.planning.memory import describe_weights, format_bytes
from sliceway import AdapterStatus, SpeculationCounts, Status


def show(status: Status, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(status), indent=2))
        return
    print(f"{status.model}: {status.state}" + (f" ({status.detail})" if status.detail else ""))
    if status.random_weights:
        print(RANDOM_WEIGHTS)
    if not status.weights_fingerprint:
        return
    kv, requests = status.kv, status.requests
    weights = describe_weights(status.dtype, status.quantization)
    print(f"Weights:  {weights}, fingerprint {status.weights_fingerprint}")
    print(f"Context:  {status.max_model_len} tokens")
    print(
        f"KV cache: {kv.used_pages} used, {kv.cached_pages} cached and {kv.free_pages} free pages "
        f"of {kv.page_size} tokens, in {status.kv_cache_dtype}"
    )
    print(
        f"Requests: {requests.running} running, {requests.waiting} waiting; "
        f"{requests.preemptions} preemptions so far"
    )
    if status.speculation.drafts:
        print(f"Guesses:  {describe_acceptance(status.speculation)}")
    for adapter in status.adapters:
        print(f"Adapter:  {describe_adapter(adapter)}")
    if status.last_failure:
        print(f"Recovery: {status.recoveries} so far; the last failure: {status.last_failure}")
    table = Table(
        "Replica", "Stage", "Host", "Address", "PID", "Layers", "Read", "Kernels", box=box.SIMPLE
    )
    for worker in status.workers:
        layers = f"{worker.layers[0]}-{worker.layers[1] - 1}"
        place = (worker.replica, worker.stage, worker.rank, worker.address, worker.pid)
        table.add_row(*map(str, place), layers, format_bytes(worker.bytes_read), worker.kernels)
    Console(markup=False, highlight=False).print(table)


def describe_adapter(adapter: AdapterStatus) -> str:
    size = format_bytes(adapter.bytes)
    return f"{adapter.name}: rank {adapter.rank}, {size}, digest {adapter.digest}"


def describe_acceptance(counts: SpeculationCounts) -> str:
    accepted, drafted = counts.accepted_tokens, counts.draft_tokens
    return (
        f"{accepted} of {drafted} accepted ({accepted / drafted:.0%}), so a step that checks them "
        f"gives {1 + accepted / counts.drafts:.1f} tokens"
    )

"""Draws a server's pipelines live."""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import asdict

from grpc import StatusCode
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from orchestrator.cli.status_view import describe_acceptance
from orchestrator.config.settings import RANDOM_WEIGHTS
from sliceway import Client, SlicewayError, Status, WorkerStatus

_INTERVAL_S = 1.0
_BAR = 20
_ACTIVITIES = {"compute": ("█", "green"), "transfer": ("▒", "yellow"), "idle": ("·", "dim")}
_STATE_STYLES = {"ready": "green", "recovering": "red"}


def watch(client: Client, as_json: bool) -> None:
    """Until interrupted. Where output is not a terminal, each frame follows the last."""
    console = Console(markup=False, highlight=False, emoji=False)
    if as_json:
        for seen in _readings(client):
            print(
                json.dumps(asdict(seen) if isinstance(seen, Status) else {"error": seen}),
                flush=True,
            )
    elif not console.is_terminal:
        for frame in _frames(client):
            console.print(frame, "")
    else:
        with Live(console=console, auto_refresh=False) as live:
            for frame in _frames(client):
                live.update(frame, refresh=True)


def _readings(client: Client) -> Iterator[Status | str]:
    """A wrong address fails at once. A server that goes away later is waited for."""
    yield client.status()
    while True:
        time.sleep(_INTERVAL_S)
        try:
            yield client.status(timeout=5)
        except SlicewayError as error:
            if error.code not in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                raise
            yield f"{client.address} does not answer"


def _frames(client: Client) -> Iterator[RenderableType]:
    before, then = None, 0.0
    for seen in _readings(client):
        if isinstance(seen, Status):
            now = time.monotonic()
            yield draw(seen, before or seen, now - then)
            before, then = seen, now
        else:
            yield Text(seen, "red")


def draw(status: Status, before: Status, seconds: float) -> RenderableType:
    """Rates are over the `seconds` since `before`."""
    requests, kv = status.requests, status.kv
    title = Text.assemble(
        f"{status.model}: ",
        (status.state, _STATE_STYLES.get(status.state, "yellow")),
        f" ({status.detail})" if status.detail else "",
    )
    if status.random_weights:
        title.append(f"\n{RANDOM_WEIGHTS}", "bold red")
    if not kv.total_pages:
        return title
    written = max(requests.generated_tokens - before.requests.generated_tokens, 0) / seconds
    read = max(requests.prompt_tokens - before.requests.prompt_tokens, 0) / seconds
    load = Text(
        f"{requests.running} running, {requests.waiting} waiting; {written:.0f} tokens/s out, "
        f"{read:.0f} in; {requests.preemptions} preemptions, {status.recoveries} recoveries"
    )
    if status.adapters:
        load.append(f", {len(status.adapters)} adapter(s)")
    if status.speculation.drafts:
        load.append(f"\nGuesses so far: {describe_acceptance(status.speculation)}")
    shares = [pages / kv.total_pages for pages in (kv.used_pages, kv.cached_pages, kv.free_pages)]
    cache = Text.assemble(
        "KV cache ", _bar(shares), " {:.0%} used, {:.0%} cached".format(*shares[:2])
    )
    earlier = {(w.node, w.pid): w for w in before.workers}
    pipelines: list[RenderableType] = []
    for replica, workers in itertools.groupby(status.workers, lambda w: w.replica):
        boxes: list[RenderableType] = []
        for _, hosts in itertools.groupby(workers, lambda w: w.stage):
            first, *others = hosts
            box = _stage(first, earlier.get((first.node, first.pid)), len(others))
            boxes += [Text("\n\n\n→"), box] if boxes else [box]
        pipelines += [Text(f"Replica {replica}", "bold"), Columns(boxes)]
    return Group(title, load, cache, *pipelines)


def _stage(now: WorkerStatus, before: WorkerStatus | None, other_hosts: int) -> Panel:
    def reading(worker: WorkerStatus) -> list[float]:
        return [worker.steps, *(getattr(worker, f"{name}_seconds") for name in _ACTIVITIES)]

    steps, *times = totals = reading(now)
    if before is not None:
        changes = [new - old for new, old in zip(totals, reading(before), strict=True)]
        if min(changes) >= 0 and any(changes):  # A recovery starts the counts again.
            steps, *times = changes
    span = sum(times)
    shares = [seconds / span for seconds in times] if span else [0.0, 0.0, 1.0]
    lines = [
        Text(now.address + (f" and {other_hosts} more" if other_hosts else "")),
        _bar(shares),
        *(
            Text.assemble((mark, style), f" {name:<9}{share:>5.0%}")
            for (name, (mark, style)), share in zip(_ACTIVITIES.items(), shares, strict=True)
        ),
        Text(f"{steps / span if span else 0:.0f} steps/s"),
    ]
    layers = f"layers {now.layers[0]}-{now.layers[1] - 1}"
    return Panel.fit(Group(*lines), title=f"stage {now.stage}", subtitle=layers)


def _bar(shares: list[float]) -> Text:
    edges = [0, *(round(_BAR * total) for total in itertools.accumulate(shares))]
    widths = [stop - start for start, stop in itertools.pairwise(edges)]
    looks = _ACTIVITIES.values()
    return Text.assemble(
        *((mark * n, style) for (mark, style), n in zip(looks, widths, strict=True))
    )

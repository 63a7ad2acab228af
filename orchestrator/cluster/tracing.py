"""Has every host record a JAX trace at the same time, and fetches the files."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import Any

from orchestrator.cluster.members import Member, explained
from orchestrator.tasks import all_of
from workers.errors import ServingError

_PIECE_BYTES = 1 << 20
_WRITING_S = 300  # A long trace takes a while to write out.
_READING_S = 30


async def trace_hosts(
    hosts: Mapping[str, Member], seconds: float
) -> AsyncGenerator[tuple[str, bytes], None]:
    """Pieces of files, which are named after the keys of `hosts`. Raises `ServingError`."""
    patience_s = seconds + _WRITING_S
    traces = await all_of(
        *(_ask(member, member.actor.trace.remote(seconds), patience_s) for member in hosts.values())
    )
    for (name, member), sizes in zip(hosts.items(), traces, strict=True):
        for suffix, size in sizes.items():
            for start in range(0, size, _PIECE_BYTES):
                call = member.actor.read_trace.remote(suffix, start, _PIECE_BYTES)
                yield f"{name}.{suffix}", await _ask(member, call, _READING_S)


async def _ask(member: Member, call: Awaitable[Any], patience_s: float) -> Any:
    try:
        return await asyncio.wait_for(explained(member, "tracing", call), patience_s)
    except TimeoutError:
        raise ServingError(f"{member.name} gave no trace in {patience_s:g} s") from None

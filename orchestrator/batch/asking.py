"""Sends one line through the request path, and tells a final reply from a passing one."""

import asyncio

from grpc import StatusCode

from orchestrator.batch.lines import CHAT_URL, COMPLETIONS_URL, RequestLine
from orchestrator.batch.records import Reply
from orchestrator.frontend.generation import Backend
from orchestrator.frontend.stats import note_failure
from orchestrator.gateway.http.chat import CHAT
from orchestrator.gateway.http.completions import COMPLETIONS
from orchestrator.gateway.http.errors import error_body, error_status
from orchestrator.gateway.http.exchange import open_exchange

_ENDPOINTS = {CHAT_URL: CHAT, COMPLETIONS_URL: COMPLETIONS}
_ATTEMPTS = 10


class Unavailable(Exception):
    """The server takes no more requests."""


async def ask(backend: Backend, line: RequestLine, request_id: str) -> Reply | None:
    """None if the server stayed too busy. Neither that nor `Unavailable` is the line's fault."""
    for _ in range(_ATTEMPTS):
        try:
            async with open_exchange(backend, _ENDPOINTS[line.url], line.body, request_id) as asked:
                return Reply(200, await asked.whole())
        except Exception as failure:
            error = note_failure(backend.metrics, request_id, failure)
        if error.code is StatusCode.UNAVAILABLE:
            raise Unavailable(error.message)
        if error.code is not StatusCode.RESOURCE_EXHAUSTED:
            return Reply(error_status(error), error_body(error))
        await asyncio.sleep(error.retry_after or 1)
    return None

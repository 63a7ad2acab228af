"""Refusals in OpenAI's shape."""

import math
from typing import Any

from grpc import StatusCode

from orchestrator.limits import TOO_LONG
from sliceway import SlicewayError

# The HTTP status, and OpenAI's type and code.
_KINDS = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    StatusCode.FAILED_PRECONDITION: (400, "invalid_request_error", "unsupported_by_model"),
    StatusCode.UNAUTHENTICATED: (401, "invalid_request_error", "invalid_api_key"),
    StatusCode.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "rate_limit_exceeded"),
    StatusCode.UNAVAILABLE: (503, "server_error", "unavailable"),
}
_FAILURE = (500, "server_error", None)


class BadRequest(SlicewayError):
    """A fault in the HTTP request itself, or in one of its parameters."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
        self.param = param
        self.status = status


def error_status(error: SlicewayError) -> int:
    return error.status if isinstance(error, BadRequest) else _KINDS.get(error.code, _FAILURE)[0]


def error_body(error: SlicewayError) -> dict[str, Any]:
    _, kind, code = _KINDS.get(error.code, _FAILURE)
    param = error.param if isinstance(error, BadRequest) else None
    # Applications look for this code in order to shorten a chat.
    if error.message.startswith(TOO_LONG):
        code = "context_length_exceeded"
    message = error.message.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_headers(error: SlicewayError) -> dict[str, str]:
    if error.code is StatusCode.UNAUTHENTICATED:
        return {"www-authenticate": "Bearer"}
    if (wait := error.retry_after) is None:
        return {}
    return {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(round(1000 * wait))}

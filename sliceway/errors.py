"""The one exception that the client raises for a call that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

RETRY_HINT = "grpc-retry-pushback-ms"  # gRPC's own name for it, in trailing metadata.


class SlicewayError(Exception):
    """A refusal or a failure. `code` is its gRPC status code.

    `retry_after` is set if the server was only too busy: the seconds to wait before trying again.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> SlicewayError:
    return SlicewayError(grpc.StatusCode.INVALID_ARGUMENT, message)


@contextmanager
def translated() -> Iterator[None]:
    """Turns gRPC's errors into `SlicewayError`."""
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        hint = next((int(value) / 1000 for key, value in trailers if key == RETRY_HINT), None)
        raise SlicewayError(error.code(), error.details() or "", hint) from None

"""The one exception that the client raises for a call that fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class SlicewayError(Exception):
    """A refusal or a failure. `code` is its gRPC status code."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise SlicewayError(error.code(), error.details() or "") from None

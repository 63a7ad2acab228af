"""What the two clients share about talking to a server."""

import time

import grpc

from sliceway.errors import SlicewayError
from sliceway.status import Status

DEFAULT_ADDRESS = "127.0.0.1:9000"
GENERATE_TIMEOUT_S = 3600.0
QUICK_TIMEOUT_S = 30.0
POLL_S = 0.1

_THIS_MACHINE = ("127.", "localhost:", "0.0.0.0:", "[::1]:", "[::]:")


def channel_options(address: str) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        # Find a server soon after it starts.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Notice a vanished server during a call that has nothing to send yet.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
        # gRPC would send even these through `https_proxy`.
        ("grpc.enable_http_proxy", int(not address.startswith(_THIS_MACHINE))),
    ]


class ReadyWait:
    """The rules of `wait_ready`, apart from how to call and how to sleep."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._deadline = time.monotonic() + timeout
        self._last_seen = "it did not answer"

    def call_timeout(self) -> float:
        return min(max(self._deadline - time.monotonic(), POLL_S), QUICK_TIMEOUT_S)

    def not_yet(self, answer: Status | SlicewayError) -> None:
        """Raises if there is no point in asking again."""
        if isinstance(answer, Status):
            self._last_seen = f"it is {answer.state} ({answer.detail})"
        elif answer.code is grpc.StatusCode.UNAVAILABLE:
            self._last_seen = answer.message
        elif answer.code not in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED):
            raise answer
        if time.monotonic() >= self._deadline:
            raise SlicewayError(
                grpc.StatusCode.DEADLINE_EXCEEDED,
                f"the server at {self._address} was not ready within {self._timeout:g} s: "
                f"{self._last_seen}",
            )

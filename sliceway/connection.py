"""What the two clients share about talking to a server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc

from sliceway.credentials import Tls, key_metadata
from sliceway.errors import SlicewayError, translated
from sliceway.generation import Generation
from sliceway.requests import Options
from sliceway.status import Status
from sliceway.v1 import inference_pb2 as pb
from sliceway.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:9000"
GENERATE_TIMEOUT_S = 3600.0
QUICK_TIMEOUT_S = 30.0
RESUME_TIMEOUT_S = 120.0
PROFILE_TIMEOUT_S = 900.0
LOAD_TIMEOUT_S = 900.0
POLL_S = 0.1

_THIS_MACHINE = ("127.", "localhost:", "0.0.0.0:", "[::1]:", "[::]:")


def channel_options(address: str) -> list[tuple[str, int | str]]:
    return [
        ("grpc.max_receive_message_length", -1),
        # Find a server soon after it starts.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Notice a vanished server during a call that has nothing to send yet.
        ("grpc.keepalive_time_ms", 15_000),
        ("grpc.http2.ping_timeout_ms", 15_000),
        ("grpc.http2.max_pings_without_data", 0),
        # gRPC would send even these through `https_proxy`.
        ("grpc.enable_http_proxy", int(not address.startswith(_THIS_MACHINE))),
    ]


class Servers:
    """The addresses that a client may use, and the one in use. Channels open on first use."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        library: Any,  # `grpc` or `grpc.aio`
        resume_timeout: float,
        api_key: str | None,
        tls: bool | Tls,
    ) -> None:
        self._addresses = addresses.split(",") if isinstance(addresses, str) else list(addresses)
        self._addresses = list(dict.fromkeys(address.strip() for address in self._addresses))
        if not self._addresses or not all(self._addresses):
            raise SlicewayError(grpc.StatusCode.INVALID_ARGUMENT, "the server's address is empty")
        self.address = self._addresses[0]
        self._library, self._resume_timeout = library, resume_timeout
        self.metadata = key_metadata(api_key)
        tls = Tls() if tls is True else tls
        self._credentials = tls.credentials() if tls else None
        self._server_name = tls.server_name if tls else None
        self._channels: dict[str, tuple[Any, Any]] = {}
        self._retired = False

    def current(self) -> tuple[str, Any]:
        """The address in use, and its stub."""
        if self._retired:
            raise SlicewayError(grpc.StatusCode.CANCELLED, "the client is closed")
        address = self.address
        if address not in self._channels:
            channel = self._connect(address)
            self._channels.setdefault(address, (channel, InferenceServiceStub(channel)))
        return address, self._channels[address][1]

    def move_on(self, failed: str) -> None:
        """Calls that fail at one address together move to the next one, and no further."""
        self.address = self._addresses[(self._addresses.index(failed) + 1) % len(self._addresses)]

    def attempts(self) -> Iterator[AbstractContextManager[Any]]:
        """A block for each server. All but the last swallow UNAVAILABLE."""

        @contextmanager
        def attempt(last: bool) -> Iterator[Any]:
            address, stub = self.current()
            try:
                with translated():
                    yield stub
            except SlicewayError as error:
                if last or error.code is not grpc.StatusCode.UNAVAILABLE:
                    raise
                self.move_on(address)

        return (attempt(address == self._addresses[-1]) for address in self._addresses)

    def begin(self, prompt: pb.Prompt, options: Options, timeout: float) -> Generation:
        servers = len(self._addresses)
        return Generation(prompt, options, timeout, self._resume_timeout, servers, self.metadata)

    def retire(self) -> list[Any]:
        """The channels to close."""
        self._retired = True
        return [channel for channel, _ in self._channels.values()]

    def _connect(self, address: str) -> Any:
        options = channel_options(address)
        if self._credentials is None:
            return self._library.insecure_channel(address, options)
        if self._server_name is not None:
            options.append(("grpc.ssl_target_name_override", self._server_name))
        return self._library.secure_channel(address, self._credentials, options)


class ReadyWait:
    """The rules of `wait_ready`, apart from how to call and how to sleep."""

    def __init__(self, servers: Servers, timeout: float) -> None:
        self._servers, self._timeout = servers, timeout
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
                f"the server at {self._servers.address} was not ready within {self._timeout:g} s: "
                f"{self._last_seen}",
            )
        self._servers.move_on(self._servers.address)

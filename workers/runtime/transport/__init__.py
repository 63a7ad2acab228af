"""What carries messages and activations between the parties of a pipeline.

`links` does so over ZeroMQ. Nothing above these interfaces knows that.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from workers.messages.steps import Message

HostTensors = Mapping[str, NDArray[Any]]


class Envelope(NamedTuple):
    message: Message
    tensors: dict[str, NDArray[Any]]


class ActivationTransport(Protocol):
    """The way to one receiver. What is sent arrives in order, and sending does not block."""

    def send(self, message: Message) -> None: ...

    def send_activations(self, number: int, tensors: HostTensors) -> None:
        """The receiver gets an `Activations` message, with these tensors."""


class Receiver(Protocol):
    """The end at which all that is sent to one host arrives."""

    def wait(self, timeout_s: float) -> bool:
        """Whether a message has come."""

    def take(self) -> Envelope | None:
        """The message that has come; None if it was not for this epoch."""

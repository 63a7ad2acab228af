"""The ways in which the gateway says no."""

from grpc import StatusCode

from sliceway import SlicewayError


def invalid(message: str) -> SlicewayError:
    return SlicewayError(StatusCode.INVALID_ARGUMENT, message)


def unsupported(message: str) -> SlicewayError:
    """The request is fine, but this model cannot serve it."""
    return SlicewayError(StatusCode.FAILED_PRECONDITION, message)


def unavailable(message: str) -> SlicewayError:
    return SlicewayError(StatusCode.UNAVAILABLE, message)

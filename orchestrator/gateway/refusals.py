"""The ways in which the gateway says no."""

import random

from grpc import StatusCode

from sliceway import SlicewayError

TOO_LONG = "the prompt is too long"


def invalid(message: str) -> SlicewayError:
    return SlicewayError(StatusCode.INVALID_ARGUMENT, message)


def too_long(how: str, context: int) -> SlicewayError:
    """Clients such as LiteLLM and LangChain know an overflow by these words, and shorten a chat."""
    return invalid(
        f"{TOO_LONG}: {how}. This model's maximum context length is {context} tokens "
        "(--max-model-len), for the prompt and the output together"
    )


def unsupported(message: str) -> SlicewayError:
    """The request is fine, but this model cannot serve it."""
    return SlicewayError(StatusCode.FAILED_PRECONDITION, message)


def overloaded(message: str) -> SlicewayError:
    # The hint varies, so that those who were refused together do not come back together.
    seconds = round(random.uniform(0.5, 1.5), 1)
    return SlicewayError(
        StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again in {seconds} s", retry_after=seconds
    )


def unavailable(message: str) -> SlicewayError:
    return SlicewayError(StatusCode.UNAVAILABLE, message)


def no_admins() -> SlicewayError:
    return SlicewayError(
        StatusCode.PERMISSION_DENIED,
        "changing adapters at run time is off; start the server with --admin-key",
    )


def unauthenticated(kind: str = "API") -> SlicewayError:
    return SlicewayError(
        StatusCode.UNAUTHENTICATED, f"the {kind} key is missing or wrong; send it as a bearer token"
    )

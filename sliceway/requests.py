"""What a caller passes in, and its translation into protocol messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import grpc

from sliceway.errors import SlicewayError
from sliceway.v1 import inference_pb2 as pb


class Message(TypedDict):
    role: str
    content: str


Messages = Sequence[Message | Mapping[str, str]]
Prompt = str | Sequence[int] | Messages  # Text, token ids, or a chat.


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `chat`. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    priority: int | None


def prompt_message(prompt: Prompt) -> pb.Prompt:
    with _blamed_on("prompt"):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | Mapping):
            raise TypeError(f"expected text, token ids or messages, not {type(prompt).__name__}")
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            return chat_message(items)
        return pb.Prompt(token_ids=pb.TokenIds(ids=items))


def chat_message(messages: Messages) -> pb.Prompt:
    with _blamed_on("messages"):
        return pb.Prompt(chat=pb.Chat(messages=[pb.ChatMessage(**m) for m in messages]))


def options_message(options: Options) -> pb.GenerationOptions:
    message = pb.GenerationOptions()
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}; use {', '.join(Options.__annotations__)}")
        field: dict[str, Any] = {
            name: [value] if name == "stop" and isinstance(value, str) else value
        }
        with _blamed_on(name):
            message.MergeFrom(pb.GenerationOptions(**field))
    return message


def tokenize_message(prompt: Prompt, add_special_tokens: bool) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(prompt=prompt_message(prompt), add_special_tokens=add_special_tokens)


def detokenize_message(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    with _blamed_on("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    """A value that the protocol cannot even carry is refused as the server would refuse it."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise SlicewayError(grpc.StatusCode.INVALID_ARGUMENT, f"invalid {name}: {error}") from None

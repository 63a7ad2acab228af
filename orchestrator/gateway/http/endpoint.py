"""What sets one of OpenAI's generating endpoints apart from the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.frontend.generation import Generator
from orchestrator.gateway.http.body import Body
from orchestrator.gateway.http.parameters import Delivery
from sliceway.v1 import inference_pb2 as pb

Json = dict[str, Any]
# Gives one choice's own fields, for each of its pieces in turn or for its whole output.
WriteChoice = Callable[[pb.Output], Json]


@dataclass(frozen=True)
class Job:
    delivery: Delivery
    prompts: Sequence[pb.Prompt]
    options: pb.GenerationOptions
    begin_choice: Callable[[pb.Prompt, Sequence[int]], WriteChoice]  # Takes the prompt's ids too.
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True)
class Endpoint:
    id_prefix: str
    whole_object: str
    chunk_object: str
    read: Callable[[Body, Generator], Job]


def token_bytes(generator: Generator, token: int) -> bytes:
    processor = generator.processor
    return processor.token_bytes(token) if processor else b"token_id:%d" % token


def token_name(data: bytes) -> str:
    """Part of a character is written as OpenAI does, so that no two such parts share a name."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


def encoded(value: Any) -> msgspec.Raw:
    """The value as JSON, for a long reply to hold. As objects it takes several times the memory."""
    return msgspec.Raw(msgspec.json.encode(value))

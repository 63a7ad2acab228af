"""What generation returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sliceway.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


class Candidate(NamedTuple):
    token_id: int
    logprob: float


@dataclass(frozen=True)
class TokenLogprobs:
    token_id: int
    logprob: float
    top: list[Candidate]  # Likeliest first.


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Prompt tokens that came from the prefix cache.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # One for each token; empty unless asked for.
    finish_reason: FinishReason
    seed: int
    usage: Usage


@dataclass(frozen=True)
class Chunk:
    """What is new since the last chunk. Only the last has a finish reason and usage."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    seed: int
    usage: Usage | None


def read_result(output: pb.Output) -> Result:
    reason = _FINISH_REASONS[output.finish_reason]
    tokens = list(output.token_ids)
    return Result(output.text, tokens, _logprobs(output), reason, output.seed, _usage(output))


def read_chunk(output: pb.Output) -> Chunk:
    reason = _FINISH_REASONS.get(output.finish_reason)
    usage = _usage(output) if reason else None
    return Chunk(output.text, list(output.token_ids), _logprobs(output), reason, output.seed, usage)


def _logprobs(output: pb.Output) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(
            own.token_id, own.logprob, [Candidate(c.token_id, c.logprob) for c in own.top]
        )
        for own in output.logprobs
    ]


def _usage(output: pb.Output) -> Usage:
    usage = output.usage
    return Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)

"""Turns one request's updates into the pieces of output that a client gets."""

from collections.abc import Sequence

from grpc import StatusCode

from orchestrator.gateway.detokenizer import Detokenizer
from orchestrator.gateway.refusals import invalid
from orchestrator.gateway.stop_strings import StopMatcher
from orchestrator.gateway.tokenizer import Tokenizer
from orchestrator.scheduling.request import Request, Update
from sliceway import SlicewayError
from sliceway.v1 import inference_pb2 as pb

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class OutputStreamer:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, stops: Sequence[str]) -> None:
        self._request = request
        self._detokenizer = Detokenizer(tokenizer, request.token_ids) if tokenizer else None
        self._stops = StopMatcher(stops)
        self._num_tokens = 0
        self.cached_tokens = 0

    def push(self, updates: Sequence[Update]) -> pb.Output:
        """The next piece. One with a finish reason is the last; tokens after a stop are dropped."""
        output = pb.Output(seed=self._request.sampling.seed)
        for update in updates:
            self.cached_tokens = min(
                update.request.num_cached_tokens or 0, self._request.prompt_len
            )
            if update.error:
                raise SlicewayError(StatusCode.INTERNAL, update.error)
            for number, token in enumerate(update.token_ids):
                self._num_tokens += 1
                output.token_ids.append(token)
                if update.logprobs:
                    own = update.logprobs[number]
                    entry = output.logprobs.add(token_id=token, logprob=own.logprob)
                    for candidate, logprob in zip(own.top_ids, own.top_logprobs, strict=True):
                        entry.top.add(token_id=candidate, logprob=logprob)
                if self._detokenizer and token not in self._request.stop_ids:
                    output.text += self._stops.push(self._detokenizer.push(token))
                if self._stops.matched:
                    return self._finish(output, "stop")
            if update.finish_reason:
                if self._detokenizer:
                    output.text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
                return self._finish(output, "stop" if self._stops.matched else update.finish_reason)
        return output

    def replay(self, resume: pb.Resume) -> pb.Output:
        """Goes over what a client has already. Returns what it lacks of that, often nothing."""
        request, updates = self._request, []
        for token in resume.token_ids:
            updates.append(Update(request, [token], [], request.append(token)))
            if updates[-1].finish_reason:
                break
        if updates:
            request.num_cached_tokens = resume.cached_tokens
        output = self.push(updates)
        if len(output.token_ids) < len(resume.token_ids):
            raise invalid(f"cannot resume: the output ended after {len(output.token_ids)} tokens")
        if not 0 <= resume.num_characters <= len(output.text):
            raise invalid(
                f"cannot resume: these tokens give {len(output.text)} characters, not "
                f"{resume.num_characters}"
            )
        output.text = output.text[resume.num_characters :]
        output.ClearField("token_ids")
        return output

    def _finish(self, output: pb.Output, reason: str) -> pb.Output:
        output.finish_reason = _FINISH_REASONS[reason]
        output.usage.prompt_tokens = self._request.prompt_len
        output.usage.completion_tokens = self._num_tokens
        output.usage.cached_tokens = self.cached_tokens
        return output

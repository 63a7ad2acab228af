"""Turns one request's updates into the pieces of output that a client gets."""

from collections.abc import Sequence

from grpc import StatusCode

from orchestrator.scheduling.request import Request, Update
from orchestrator.text.detokenizer import Detokenizer, StopMatcher, StopStrings
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tool_calls import END_THINK, THINK, CallParser, Toolbox
from sliceway import SlicewayError
from sliceway.errors import invalid
from sliceway.v1 import inference_pb2 as pb
from workers.messages.steps import TokenLogprobs

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class TextOptions:
    """How a request's tokens become text. All of its choices share this."""

    def __init__(
        self, tokenizer: Tokenizer | None, options: pb.GenerationOptions, toolbox: Toolbox | None
    ) -> None:
        self.tokenizer = tokenizer
        self.toolbox = toolbox
        self.hidden_ids = _hidden_ids(tokenizer, options, toolbox) if tokenizer else frozenset()
        named: dict[str, int] = {}
        if tokenizer is not None:
            for stop in options.stop:
                for token in self.hidden_ids.intersection(tokenizer.encode(stop, False)):
                    named[tokenizer.decode_one(token)] = token
        self.stops = StopStrings(options.stop, named)


class OutputProcessor:
    """Tokens become text, which is cut at a stop string, and then has its tool calls taken out."""

    def __init__(self, request: Request, text: TextOptions) -> None:
        self._request = request
        self._detokenizer = text.tokenizer and Detokenizer(
            text.tokenizer, request.token_ids, text.hidden_ids
        )
        self._stops = StopMatcher(text.stops)
        self._stand_ins = text.stops.stand_ins
        self._calls = None
        if toolbox := text.toolbox:
            names = {tool.name for tool in toolbox.callable}
            self._calls = CallParser(toolbox.format, names, toolbox.thinking)
        self._num_tokens = 0
        self.owes_scores = request.prompt_logprobs is not None
        self.cached_tokens = 0

    def push(self, updates: Sequence[Update]) -> pb.Output:
        """The next piece. One with a finish reason is the last; tokens after a stop are dropped."""
        output = pb.Output(seed=self._request.sampling.seed)
        reason = None
        texts: list[str] = []
        for update in updates:
            if reason := self._add(update, output, texts):
                break
        output.text = "".join(texts)
        if self._calls is not None:
            output.text, calls = self._calls.push(output.text, last=reason is not None)
            output.tool_calls.extend(calls)
        if reason is not None:
            called = reason == "stop" and self._calls is not None and self._calls.has_called
            output.finish_reason = (
                pb.FINISH_REASON_TOOL_CALLS if called else _FINISH_REASONS[reason]
            )
            output.usage.prompt_tokens = self._request.prompt_len
            output.usage.completion_tokens = self._num_tokens
            output.usage.cached_tokens = self.cached_tokens
        return output

    def replay(self, resume: pb.Resume) -> pb.Output:
        """Goes over what a client has already. Returns what it lacks of that, often nothing."""
        request = self._request
        updates = []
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
        output.ClearField("tool_calls")
        return output

    def _add(self, update: Update, output: pb.Output, texts: list[str]) -> str | None:
        """Adds an update's tokens and text. Returns the finish reason, if this is the end."""
        request = update.request
        stops = self._stops
        self.cached_tokens = min(request.num_cached_tokens or 0, request.prompt_len)
        if update.error:
            raise SlicewayError(StatusCode.INTERNAL, update.error)
        if request.guide is not None and request.guide.error:
            raise request.guide.error
        if self.owes_scores:
            self.owes_scores = False
            output.prompt_logprobs.extend(map(_entry, request.token_ids[1:], request.scores))
        # A request for scores alone still ends by making a token.
        for number, token in enumerate(update.token_ids[: request.max_tokens]):
            self._num_tokens += 1
            output.token_ids.append(token)
            if update.logprobs:
                output.logprobs.append(_entry(token, update.logprobs[number]))
            if self._detokenizer and token not in request.stop_ids:
                text = self._stand_ins.get(token) or self._detokenizer.push(token)
                texts.append(stops.push(text, self._num_tokens >= request.min_tokens))
            if stops.matched:
                return "stop"
        if update.finish_reason and self._detokenizer:
            texts += stops.push(self._detokenizer.flush()), stops.flush()
        if update.finish_reason and not request.max_tokens:
            return "length"
        return "stop" if stops.matched else update.finish_reason


def _entry(token: int, own: TokenLogprobs) -> pb.TokenLogprobs:
    entry = pb.TokenLogprobs(token_id=token, logprob=own.logprob)
    for candidate, logprob in zip(own.top_ids, own.top_logprobs, strict=True):
        entry.top.add(token_id=candidate, logprob=logprob)
    return entry


def _hidden_ids(
    tokenizer: Tokenizer, options: pb.GenerationOptions, toolbox: Toolbox | None
) -> frozenset[int]:
    if options.HasField("skip_special_tokens") and not options.skip_special_tokens:
        return frozenset()
    if toolbox is None:
        return tokenizer.special_ids
    tags = toolbox.format.opening, toolbox.format.closing, THINK, END_THINK
    return tokenizer.special_ids - {tokenizer.added_ids.get(tag) for tag in tags}

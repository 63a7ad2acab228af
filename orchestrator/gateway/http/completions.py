"""/v1/completions"""

import codecs
from collections.abc import Sequence
from typing import Any

from orchestrator import limits
from orchestrator.frontend.generation import Generator
from orchestrator.gateway.http.body import Body
from orchestrator.gateway.http.endpoint import (
    Endpoint,
    Job,
    Json,
    encoded,
    finite,
    token_bytes,
    token_name,
)
from orchestrator.gateway.http.errors import BadRequest
from orchestrator.gateway.http.parameters import read_delivery, read_options
from sliceway.requests import options_message, prompt_message
from sliceway.v1 import inference_pb2 as pb

_DEFAULT_MAX_TOKENS = 16  # OpenAI's. The model's own comes first, and an explicit null lifts it.


def _read(body: Body, generator: Generator) -> Job:
    delivery, options = read_delivery(body), read_options(body)
    prompts = body.need("prompt", str | list[Any])
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        prompts = [prompts]
    limits.check("the number of prompts times n", len(prompts) * delivery.n, limits.CHOICES)
    for prompt in prompts:
        _check_prompt(prompt, generator)
    has_default = body.has("max_tokens") or generator.rules.defaults.max_new_tokens is not None
    default = None if has_default else _DEFAULT_MAX_TOKENS
    options["max_tokens"] = body.take(
        "max_completion_tokens", int, body.take("max_tokens", int, default)
    )
    options["logprobs"] = logprobs = body.take("logprobs", int)
    echo = body.take("echo", bool, False)
    if echo:
        size = delivery.n * sum(len(p.encode()) for p in prompts if isinstance(p, str))
        limits.check("the size in bytes of the prompts to echo, times n", size, limits.ECHO_BYTES)
    if echo and (logprobs is not None or options["max_tokens"] == 0):
        options["prompt_logprobs"] = logprobs or 0
    special = body.take("add_special_tokens", bool, True)
    body.finish()
    asked = options_message(options)

    def begin_choice(prompt: pb.Prompt, ids: Sequence[int]) -> Any:
        return _Choice(generator, asked, (prompt, ids) if echo else None).write

    messages = [prompt_message(prompt, {}) for prompt in prompts]
    return Job(delivery, messages, asked, begin_choice, special, echo)


def _check_prompt(prompt: Any, generator: Generator) -> None:
    if isinstance(prompt, list):
        generator.rules.check_length(len(prompt))  # Before going through millions.
    if not (
        isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int})
    ):
        raise BadRequest("prompt must be text, a list of token ids, or a list of those", "prompt")


class _Choice:
    def __init__(
        self,
        generator: Generator,
        options: pb.GenerationOptions,
        echo: tuple[pb.Prompt, Sequence[int]] | None,
    ) -> None:
        self._generator, self._options, self._echo = generator, options, echo
        self._processor = generator.processor
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def write(self, output: pb.Output) -> Json:
        text = ""
        logprobs: Json | None = None
        if self._options.HasField("logprobs"):
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._echo is not None:
            (prompt, ids), self._echo = self._echo, None
            text = prompt.text
            if self._processor and not text:
                text = self._processor.tokenizer.decode(list(ids))
            if logprobs is not None:
                self._add_prompt(logprobs, text, ids, output)
            self._offset = len(text)
            self._characters.reset()
        if logprobs is not None:
            for entry in output.logprobs:
                self._add(logprobs, entry.token_id, entry)
        return {"text": text + output.text, "logprobs": logprobs}

    def _add_prompt(self, logprobs: Json, text: str, ids: Sequence[int], output: pb.Output) -> None:
        # The tokenizer may have put a BOS or a space before the text.
        spelt = b"".join(token_bytes(self._generator, token) for token in ids[:2])
        added = [n for n in range(len(spelt)) if text[:999].encode().startswith(spelt[n:])]
        self._offset = -len(spelt[: added[0]].decode(errors="replace")) if added else 0
        for token, entry in zip(ids, [None, *output.prompt_logprobs], strict=True):
            self._add(logprobs, token, entry)

    def _add(self, logprobs: Json, token: int, entry: pb.TokenLogprobs | None) -> None:
        data = token_bytes(self._generator, token)
        logprobs["tokens"].append(token_name(data))
        logprobs["text_offset"].append(max(self._offset, 0))
        self._offset += len(self._characters.decode(data))
        top: dict[str, float] | None = None
        if entry is not None:
            top = {}
            candidates: list[Any] = [*entry.top, entry]
            for each in candidates:
                name = token_name(token_bytes(self._generator, each.token_id))
                top.setdefault(name, finite(each.logprob))
        logprobs["token_logprobs"].append(None if entry is None else finite(entry.logprob))
        logprobs["top_logprobs"].append(encoded(top))


COMPLETIONS = Endpoint("cmpl", "text_completion", "text_completion", _read)

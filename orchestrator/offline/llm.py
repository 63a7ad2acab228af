"""`LLM`, which runs the controller on a thread of the calling program and opens no port."""

import asyncio
import itertools
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from typing import Any, Self, Unpack

import msgspec
from grpc import StatusCode

from orchestrator.cli.serving import prepare_process
from orchestrator.cli.terminal import JobDisplay
from orchestrator.config.keywords import settings_from_keywords
from orchestrator.config.settings import UsageError
from orchestrator.frontend.generation import Generator
from orchestrator.limits import invalid
from orchestrator.offline.controller_thread import ControllerThread
from orchestrator.offline.shapes import (
    RequestOutput,
    SamplingParams,
    read_completion,
    read_logprobs,
)
from orchestrator.tasks import all_of
from sliceway import SlicewayError
from sliceway.chats import Messages
from sliceway.requests import ChatOptions, chat_message, prompt_message, tokenize_message
from sliceway.results import WholeOutput
from sliceway.v1 import inference_pb2 as pb
from workers.errors import ServingError
from workers.messages.startup import WeightsFactory

Prompt = str | Mapping[str, Any]  # Text, {"prompt": text} or {"prompt_token_ids": ids}.
Params = SamplingParams | Sequence[SamplingParams] | None

_RETRIES = 30
_OF_PORTS = re.compile(r"host|(grpc|http)_port|(api|admin)_key.*|ssl_.*")
_REFUSALS = (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION, StatusCode.NOT_FOUND)


class LLM:
    """A model that generates for lists of prompts. Settings are those of `serve`, without ports.

    It joins the Ray that the program is connected to or runs in, or else starts one. It is ready
    when the constructor returns, and holds its workers until it is closed.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, weights: WeightsFactory | None = None, **flags: Any
    ) -> None:
        if of_ports := sorted(filter(_OF_PORTS.fullmatch, flags)):
            raise UsageError(f"LLM() opens no port, so it takes no {of_ports[0]}; use serve()")
        settings = settings_from_keywords("LLM()", {"log_requests": False} | flags, weights)
        self._controller = ControllerThread(os.fspath(model), prepare_process(settings), weights)
        self._finalizer = weakref.finalize(self, self._controller.stop)
        # At `atexit` it would be too late: threads can no longer be given work.
        threading._register_atexit(self._finalizer)  # type: ignore[attr-defined]
        self._request_ids = itertools.count()
        try:
            self._generator = self._controller.wait(self._controller.ready)
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: str | None = None,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order. `lora_request` names one of `lora_modules`.

        All prompts are checked before any runs; a bad one raises `ValueError`. If the engine has
        stopped, it raises `ServingError`. A lost worker only costs time.
        """
        given = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._run(given, self._encode, sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: str | None = None,
        **template: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Like `generate`, for one chat or a list of them. Tool calls are left in the text."""

        async def encode(chat: Messages) -> tuple[str | None, list[int]]:
            asked = tokenize_message([], False, {"tools": template.get("tools")})
            asked.prompt.CopyFrom(chat_message(chat, template))
            token_ids = await self._generator.tokenize(asked)
            return await self._generator.detokenize(token_ids, False), token_ids

        if unknown := template.keys() - ChatOptions.__annotations__.keys():
            raise TypeError(f"chat() has no option {min(unknown)!r}")
        is_one = isinstance(messages, str | Mapping) or (
            messages and isinstance(messages[0], Mapping)
        )
        chats = [messages] if is_one else list(messages)
        return self._run(chats, encode, sampling_params, use_tqdm, lora_request)

    def close(self) -> None:
        """Ends the workers, and any Ray that was started for them. It may be called again."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _encode(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        match prompt:
            case str(text) | {"prompt": str(text)} if isinstance(prompt, str) or len(prompt) == 1:
                message, context = prompt_message(text, {}), self._generator.rules.max_model_len
                return text, await self._generator.encode(
                    message, max_tokens=context
                ) if text else []
            case {"prompt_token_ids": token_ids} if len(prompt) == 1:
                return None, list(prompt_message(token_ids, {}).token_ids.ids)
        raise invalid('give text, {"prompt": text} or {"prompt_token_ids": ids}')

    def _run(
        self,
        prompts: Sequence[Any],
        encode: Callable[[Any], Awaitable[tuple[str | None, list[int]]]],
        params: Params,
        shows_progress: bool,
        lora: str | None,
    ) -> list[RequestOutput]:
        if params is None:  # As in vLLM, the model's own defaults count only without any.
            defaults = msgspec.structs.asdict(self._generator.rules.defaults)
            most = defaults.pop("max_new_tokens")
            del defaults["eos_token_id"]
            params = (
                SamplingParams(**defaults)
                if most is None
                else SamplingParams(max_tokens=None, **defaults)
            )
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else list(params)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(each)} sampling_params for {len(prompts)} prompts")
        job = _Job(self._generator, self._controller.room, lora)

        async def work() -> list[RequestOutput]:
            for number, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
                with _blamed_on(number):
                    job.add(str(next(self._request_ids)), *await encode(prompt), own)
                await asyncio.sleep(0)
            return await job.run(self._controller.settings.max_queued_requests)

        if not shows_progress:
            return self._controller.call(work)
        with closing(JobDisplay(0, sum(own.n for own in each), "samples")) as display:
            return self._controller.call(work, lambda: display.show(job.done, 0, job.tokens))


class _Job:
    """The samples of one call."""

    def __init__(self, generator: Generator, room: asyncio.Semaphore, lora: str | None) -> None:
        self._generator = generator
        self._room = room
        self._lora = lora or ""
        self._tokenizer = generator.processor.tokenizer if generator.processor else None
        self._results: list[RequestOutput] = []
        self._samples: deque[tuple[int, int, pb.GenerationOptions]] = deque()
        self.done = 0
        self.tokens = 0

    def add(
        self, request_id: str, text: str | None, token_ids: list[int], params: SamplingParams
    ) -> None:
        """Checks a prompt, and queues its samples."""
        options, rules = params.options(), self._generator.rules
        options.lora = self._lora
        rules.make_request(token_ids, rules.check_options(options), None, None)
        self._samples += ((len(self._results), index, options) for index in range(params.n))
        self._results.append(RequestOutput(request_id, text, token_ids, None, []))

    async def run(self, at_once: int) -> list[RequestOutput]:
        async def take_samples() -> None:
            while self._samples:
                number, index, options = self._samples.popleft()
                async with self._room:
                    with _blamed_on(number):
                        await self._sample_patiently(self._results[number], index, options)

        if self._samples:
            await all_of(*(take_samples() for _ in range(min(at_once, len(self._samples)))))
        for result in self._results:
            result.outputs.sort(key=lambda output: output.index)
        return self._results

    async def _sample_patiently(self, *sample: Any) -> None:
        """Waits out an overload, such as a queue of grammars, while other samples get done."""
        for patience in itertools.count():
            done = self.done
            try:
                return await self._sample(*sample)
            except SlicewayError as error:
                if error.retry_after is None or (done == self.done and patience >= _RETRIES):
                    raise
                await asyncio.sleep(error.retry_after)

    async def _sample(
        self, result: RequestOutput, index: int, options: pb.GenerationOptions
    ) -> None:
        prompt = pb.Prompt(token_ids=pb.TokenIds(ids=result.prompt_token_ids))
        asked, whole = pb.GenerateStreamRequest(prompt=prompt, options=options), WholeOutput()
        if index:
            asked.options.ClearField("prompt_logprobs")
        if options.HasField("seed"):
            asked.options.seed = (options.seed + index + 2**63) % 2**64 - 2**63
        async with aclosing(self._generator.generate(asked, result.request_id)) as pieces:
            async for piece in pieces:
                whole.add(piece.output)
                self.tokens += len(piece.output.token_ids)
        output = whole.joined()
        result.outputs.append(read_completion(index, output, options, self._tokenizer))
        if asked.options.HasField("prompt_logprobs"):
            scores = (read_logprobs(entry, self._tokenizer) for entry in output.prompt_logprobs)
            result.prompt_logprobs = [None, *scores]
        self.done += 1


@contextmanager
def _blamed_on(number: int) -> Iterator[None]:
    try:
        yield
    except SlicewayError as error:
        kind = ValueError if error.code in _REFUSALS else ServingError
        raise kind(f"prompt {number}: {error.message}") from None

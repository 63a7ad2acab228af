"""One OpenAI request from its JSON to its reply: a generation for each of its choices."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

import msgspec
from grpc import StatusCode

from orchestrator.frontend.generation import Backend, Generator, Pieces
from orchestrator.gateway.http.body import Body
from orchestrator.gateway.http.endpoint import Endpoint, Job, Json, WriteChoice, encoded
from orchestrator.offloading import offload
from orchestrator.tasks import all_of
from sliceway import SlicewayError
from sliceway.results import FINISH_REASONS, WholeOutput
from sliceway.v1 import inference_pb2 as pb
from workers.loading.adapters import Adapter

_SMALL_BODY = 1 << 14  # Bytes. Reading this takes less than handing it to a thread.
_QUICK_WRITE = 1 << 11  # Likewise for writing a choice, in the measure of `offload`.


@dataclass
class _Choice:
    index: int
    pieces: Pieces
    prompt_ids: Sequence[int]
    prompt_ids_json: msgspec.Raw | None  # A prompt's samples share it.
    write: WriteChoice
    new_tokens: int = 0
    cached_tokens: int = 0


class Exchange:
    """All its choices have been accepted, so what is wrong with a request is known by now."""

    def __init__(self, job: Job, head: Json, choices: Sequence[_Choice]) -> None:
        self.delivery, self._head, self._choices = job.delivery, head, choices
        self._echo = job.echo

    async def whole(self) -> Json:
        async def read(choice: _Choice) -> Json:
            whole = WholeOutput()
            async for piece in choice.pieces:
                whole.add(piece.output)
            choice.cached_tokens = piece.cached_tokens
            return await self._write(choice, whole.joined())

        choices = await all_of(*map(read, self._choices))
        return self._head | {"choices": choices, "usage": self._usage()}

    async def stream(self, send: Callable[[Json], Awaitable[None]]) -> None:
        async def forward(choice: _Choice) -> None:
            async for piece in choice.pieces:
                choice.cached_tokens = piece.cached_tokens
                chunk = self._head | {"choices": [await self._write(choice, piece.output)]}
                if self.delivery.final_usage:
                    chunk["usage"] = self._usage() if self.delivery.running_usage else None
                await send(chunk)

        await all_of(*map(forward, self._choices))
        if self.delivery.final_usage:
            await send(self._head | {"choices": [], "usage": self._usage()})

    async def _write(self, choice: _Choice, output: pb.Output) -> Json:
        first = not choice.new_tokens
        entries = len(output.logprobs) + len(output.prompt_logprobs)
        echoed = len(choice.prompt_ids) if first and self._echo else 0
        if (size := 32 * entries + echoed) > _QUICK_WRITE:
            fields = await offload(size, choice.write, output)
        else:
            fields = choice.write(output)
        choice.new_tokens += len(output.token_ids)
        reason = FINISH_REASONS.get(output.finish_reason)
        fields = {"index": choice.index, **fields, "finish_reason": reason}
        if reason is not None:
            fields["seed"] = output.seed
        if self.delivery.token_ids:
            fields["token_ids"] = list(output.token_ids)
            if first:
                fields["prompt_token_ids"] = choice.prompt_ids_json
        return fields

    def _usage(self) -> Json:
        prompts = self._choices[:: self.delivery.n]  # Each counts once.
        read = sum(len(choice.prompt_ids) for choice in prompts)
        written = sum(choice.new_tokens for choice in self._choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in prompts)},
        }


@asynccontextmanager
async def open_exchange(
    backend: Backend, endpoint: Endpoint, data: bytes, request_id: str
) -> AsyncIterator[Exchange]:
    """Leaving the block cancels whatever still runs."""
    generator = backend.generator()

    def read() -> Job:
        return endpoint.read(Body(data), generator)

    job = read() if len(data) < _SMALL_BODY else await offload(len(data), read)
    name = job.delivery.model or backend.model_name
    adapter = find_model(backend, name)
    fingerprint = generator.rules.model.weights_fingerprint
    head = {
        "id": f"{endpoint.id_prefix}-{request_id}",
        "object": endpoint.chunk_object if job.delivery.stream else endpoint.whole_object,
        "created": int(time.time()),
        "model": name,
        "system_fingerprint": f"{fingerprint}+{adapter.digest}" if adapter else fingerprint,
    }
    async with AsyncExitStack() as stack:
        yield Exchange(job, head, await _start(generator, job, adapter, request_id, stack))


def find_model(backend: Backend, name: str) -> Adapter | None:
    """None for the base model."""
    adapters = backend.generator().adapters
    if name != backend.model_name and name not in adapters.by_name:
        others = f" and {adapters.summary}" if adapters.by_name else ""
        raise SlicewayError(
            StatusCode.NOT_FOUND,
            f"the model {name[:200]!r} does not exist; this server has {backend.model_name!r}"
            + others,
        )
    return adapters.by_name.get(name)


async def _start(
    generator: Generator, job: Job, adapter: Adapter | None, request_id: str, stack: AsyncExitStack
) -> list[_Choice]:
    """A prompt's samples have consecutive seeds, and it is tokenized only for the first."""
    opening = generator.open(job.options, adapter, job.delivery.stream)
    parent = await stack.enter_async_context(opening)
    choices: list[_Choice] = []
    several = len(job.prompts) * job.delivery.n > 1

    async def begin(prompt: pb.Prompt, seed: int | None) -> tuple[Pieces, pb.Accepted]:
        name = f"{request_id}/{len(choices)}" if several else request_id
        pieces = await stack.enter_async_context(aclosing(parent.generate(prompt, name, seed)))
        return pieces, (await anext(pieces)).accepted

    for prompt in job.prompts:
        asked = prompt
        if prompt.HasField("text") and not job.add_special_tokens:
            plain = await generator.encode(prompt, (), False, generator.rules.max_model_len)
            asked = pb.Prompt(token_ids=pb.TokenIds(ids=plain))
        pieces, first = await begin(asked, None)
        ids = first.prompt.ids
        ids_json = encoded(list(ids)) if job.delivery.token_ids else None
        for sample in range(job.delivery.n):
            if sample == 1:
                asked = pb.Prompt(token_ids=first.prompt)
            if sample:
                pieces, _ = await begin(asked, (first.seed + sample + 2**63) % 2**64 - 2**63)
            write = job.begin_choice(prompt, ids)
            choices.append(_Choice(len(choices), pieces, ids, ids_json, write))
            if several:
                await asyncio.sleep(0)
    return choices

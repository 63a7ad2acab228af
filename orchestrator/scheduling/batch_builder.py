"""Decides which of the running requests go into the next step, and with how many tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.scheduling.request import Request
from workers.messages.startup import StepLimits
from workers.messages.steps import Chunk
from workers.specs.backends import ceil_div

# A request whose next token is still being sampled, and the row of logits that will give it.
Follower = tuple[Request, int]


@dataclass(frozen=True)
class SchedulerConfig:
    """How work is spread over steps."""

    groups: int = 1  # Decodes are spread over this many steps, to give every stage work.
    run_ahead: bool = False  # One more step is sent while those run, to wait on the workers.
    mixed_prefill_tokens: int | None = None  # The most in a step while any request decodes.

    @property
    def steps_in_flight(self) -> int:
        return self.groups + self.run_ahead


def build_batch(
    running: Sequence[Request],
    followers: Sequence[Follower],
    limits: StepLimits,
    scheduler_config: SchedulerConfig,
) -> tuple[list[Request], list[Chunk]]:
    """Takes a chunk from each request that it picks. Decodes come first, so no prompt stops one."""
    decodes, prefills = [], []
    for request in running:
        if (length := len(request.token_ids)) <= request.num_scheduled:
            continue
        if request.guide is not None and request.guide.mask is None:
            length -= 1  # It cannot be sampled for yet.
        count = min(length, request.reach) - request.num_scheduled
        if 0 < count <= 1 + request.num_replayed:
            decodes.append((request, count))
        elif count > 1:
            prefills.append((request, count))

    share = ceil_div(len(running) - len(prefills), scheduler_config.groups)
    decodes, followers = decodes[:share], followers[: max(share - len(decodes), 0)]
    budget = limits.max_num_batched_tokens - len(decodes) - len(followers)
    requests, chunks = [request for request, _ in (*decodes, *followers)], []
    for request, count in decodes:
        replayed = min(count - 1, budget)
        chunks.append(request.take_chunk(1 + replayed))
        budget -= replayed
    chunks += (request.take_pending(row) for request, row in followers)

    most = scheduler_config.mixed_prefill_tokens
    if prefills and most and (followers or any(request.is_decoding for request in running)):
        budget = min(budget, most)
    # Each request has one of the step's rows of logits. Those being scored share the rest.
    spare_rows = limits.max_num_seqs - len(requests) - len(prefills)
    for request, count in prefills:
        if budget == 0:
            break
        count = min(count, budget)
        if request.is_scoring:
            for_one_row = max(request.first_logit_row - request.num_scheduled, 0) + 1
            count = min(count, for_one_row + spare_rows)
            spare_rows -= max(count - for_one_row, 0)
        requests.append(request)
        chunks.append(request.take_chunk(count))
        budget -= count
    return requests, chunks

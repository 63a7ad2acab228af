"""The prefix cache's recurrent states. Pages hold a prefix only together with one of these.

A chunk can save the state at one page boundary within it, which costs one more write of the state.
A prompt saves at intervals, where it leaves another prompt, and shortly before its end. A request
that decodes saves at every boundary, and only the latest of those is meant to last.
"""

from orchestrator.scheduling.allocator import PageAllocator
from orchestrator.scheduling.request import Request
from workers.messages.startup import StepLimits
from workers.messages.steps import CacheMoves, Chunk

_INTERVAL = 1024
# A chat's next turn may lack this many of a prompt's last tokens, such as the start of a thought.
_PROMPT_TAIL = 16


class SavedStates:
    def __init__(self, limits: StepLimits) -> None:
        self.slots = PageAllocator(limits.saved_states)
        self._first = limits.state_slots - limits.saved_states  # The requests' own come before.
        self._page_size = limits.page_size

    def find(self, request: Request, length: int) -> int | None:
        """The state after that many of the request's tokens, which must fill whole pages."""
        return self.slots.find(self._key(request, length))

    def add_move(self, request: Request, chunk: Chunk, move: CacheMoves) -> None:
        """Says where a chunk's state comes from, and where to save it. `retire` must follow."""
        if request.saved_state is not None:
            move.source, request.saved_state = self._first + request.saved_state, None
        if (length := self._length_to_save(request, chunk)) and (new := self.slots.acquire((), 1)):
            move.save_slot, move.save_length = self._first + new[0], length

    def retire(self, request: Request, chunk: Chunk, is_sound: bool) -> None:
        if (move := chunk.moves) is None:
            return
        if move.source is not None:
            self.slots.release([move.source - self._first])
        if not (length := move.save_length):
            return
        # A request that ended with a step running ahead never learns that step's token.
        if is_sound and length <= len(request.token_ids):
            self.slots.publish(move.save_slot - self._first, self._key(request, length))
            if request.passing_save:
                self.slots.demote(self._key(request, request.passing_save))
            is_passing = length > request.prompt_len - _PROMPT_TAIL and length % _INTERVAL
            request.passing_save = length if is_passing else 0
        self.slots.release([move.save_slot - self._first])

    def _length_to_save(self, request: Request, chunk: Chunk) -> int:
        size, known = self._page_size, len(request.token_ids)
        end = chunk.start + len(chunk.token_ids) - chunk.num_draft_tokens
        wanted = [request.fork]
        if known == request.prompt_len:
            wanted.append((known - _PROMPT_TAIL) // size * size)
        wanted.append(end // size * size if end >= known else end - end % max(_INTERVAL, size))
        for length in wanted:
            if chunk.start < length <= end and (
                length > known or self.find(request, length) is None
            ):
                return length
        return 0

    def _key(self, request: Request, length: int) -> bytes:
        return request.page_key(length // self._page_size - 1, self._page_size)

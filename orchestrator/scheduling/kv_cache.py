"""The KV cache manager: who holds which pages and slots, and which prefixes can be found again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from orchestrator.scheduling.request import Request
from workers.messages.startup import StepLimits
from workers.specs.backends import ceil_div

_WORTH_WAITING = 64  # Tokens of a shared prefix, which would otherwise be computed twice.


class PageAllocator:
    """The pool of page ids. Each is free, used by requests, or cached: unused but findable."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))
        self._users: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_used(self) -> int:
        return len(self._users)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys`, from the first, that is in the cache."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """`shared`, from `lookup`, followed by `fresh` empty pages; or nothing, if too few."""
        if fresh > self.num_free + self.num_cached - sum(page in self._cached for page in shared):
            return None
        for page in shared:
            self._cached.pop(page, None)
        pages = [*shared, *(self._take() for _ in range(fresh))]
        for page in pages:
            self._users[page] = self._users.get(page, 0) + 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Makes a used page findable. It must be full, and computed on every stage."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # A prefix is of no use without its beginning, so its end is the first to be evicted.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page


class KVCacheManager:
    """Allocates for every kind of cache. A page id or a slot means the same in all of them.

    A slot holds a running request's row of the page table, its sampling state, and any recurrent
    state.
    """

    def __init__(self, limits: StepLimits, prefix_caching: bool) -> None:
        self.pages = PageAllocator(limits.num_pages)
        self.free_slots = list(reversed(range(limits.max_num_seqs)))
        self._page_size = limits.page_size
        # Pages alone do not hold a prefix, if there is recurrent state too.
        self._prefix_caching = prefix_caching and not limits.state_slots

    def capacity(self, request: Request) -> int:
        """The tokens that the request has pages for."""
        return len(request.pages) * self._page_size

    def cached_prefix(self, request: Request) -> list[int]:
        """The pages that the request could take from the prefix cache."""
        reusable = request.first_logit_row // self._page_size if self._prefix_caching else 0
        return self.pages.lookup(request.page_key(n, self._page_size) for n in range(reusable))

    def pages_to_add(self, request: Request, shared: Sequence[int]) -> int:
        return ceil_div(len(request.token_ids), self._page_size) - len(shared)

    def is_prefilling(self, request: Request) -> bool:
        """Whether a running request still has much to put in the prefix cache."""
        return request.num_published * self._page_size + _WORTH_WAITING <= request.prompt_len

    def has_prefix_coming(self, request: Request, cached: int, others: Iterable[Request]) -> bool:
        """Whether one of the others is computing much of what follows its `cached` pages."""
        size = self._page_size
        page = cached + ceil_div(_WORTH_WAITING, size) - 1
        if not self._prefix_caching or page >= request.first_logit_row // size:
            return False
        return any(
            other.num_published <= page < other.prompt_len // size
            and other.page_key(page, size) == request.page_key(page, size)
            for other in others
        )

    def admit(self, request: Request, shared: Sequence[int]) -> bool:
        """Gives the request a slot, and pages for all its tokens; False if there are too few."""
        pages = self.pages.acquire(shared, self.pages_to_add(request, shared))
        if pages is None:
            return False
        request.pages.extend(pages)
        request.slot = self.free_slots.pop()
        request.num_published = len(shared)
        request.num_scheduled = len(shared) * self._page_size
        return True

    def grow(self, request: Request, length: int) -> bool:
        """Adds what pages it can towards `length` tokens. True if the request has enough now."""
        while len(request.pages) * self._page_size < length:
            if (pages := self.pages.acquire((), 1)) is None:
                return False
            request.pages.extend(pages)
        return True

    def trim(self, request: Request, length: int) -> None:
        """Takes back the pages that lie wholly beyond `length` tokens."""
        kept = ceil_div(length, self._page_size)
        self.pages.release(request.pages[kept:])
        del request.pages[kept:]
        request.num_pages_sent = min(request.num_pages_sent, kept)

    def free_slot(self, request: Request) -> None:
        """Frees its slot, even with steps in flight, since workers run steps in order."""
        self.free_slots.append(request.slot)

    def publish(self, request: Request, length: int) -> None:
        """Offers the full pages among the first `length` tokens to the prefix cache."""
        # A request that ended with a step running ahead never learns that step's token.
        full = min(length, len(request.token_ids)) // self._page_size
        if self._prefix_caching and full > request.num_published:
            for number in range(request.num_published, full):
                self.pages.publish(request.pages[number], request.page_key(number, self._page_size))
        request.num_published = max(full, request.num_published)

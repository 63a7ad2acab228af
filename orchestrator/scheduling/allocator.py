"""The allocator of a pool of pages, or of saved states, with its part of the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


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

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys`, from the first, that is in the cache."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def has_room(self, shared: Sequence[int], fresh: int) -> bool:
        return fresh <= self.num_free + self.num_cached - sum(p in self._cached for p in shared)

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """`shared`, from `lookup`, followed by `fresh` empty pages; or nothing, if too few."""
        if not self.has_room(shared, fresh):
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

    def demote(self, key: bytes) -> None:
        """Makes the page of that key the next to be evicted, if it is cached."""
        if (page := self._page_of.get(key, -1)) in self._cached:
            self._cached.move_to_end(page, last=False)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

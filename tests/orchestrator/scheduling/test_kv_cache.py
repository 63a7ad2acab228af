from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator.scheduling.kv_cache import PageAllocator

TOTAL = 12


class Allocation(RuleBasedStateMachine):
    """Holders ask for pages by their content, here strings whose prefixes are the pages' keys."""

    def __init__(self):
        super().__init__()
        self.allocator = PageAllocator(TOTAL)
        self.holders = []
        self.content = {}

    @rule(text=st.text("ab", min_size=1, max_size=6), publish=st.booleans())
    def acquire(self, text, publish):
        keys = [text[: n + 1].encode() for n in range(len(text))]
        shared = self.allocator.lookup(keys)
        assert [self.content[page] for page in shared] == keys[: len(shared)]
        held = {page for pages, _ in self.holders for page in pages}
        pages = self.allocator.acquire(shared, len(keys) - len(shared))
        assert (pages is None) == (len(held | set(shared)) + len(keys) - len(shared) > TOTAL)
        if pages is not None:
            self.content.update(zip(pages, keys, strict=True))
            self.holders.append((pages, keys))
            for page, key in zip(pages, keys, strict=True) if publish else ():
                self.allocator.publish(page, key)

    @precondition(lambda self: self.holders)
    @rule(data=st.data())
    def release(self, data):
        pages, _ = self.holders.pop(data.draw(st.integers(0, len(self.holders) - 1)))
        self.allocator.release(pages)

    @invariant()
    def pages_add_up_and_none_is_overwritten(self):
        allocator = self.allocator
        assert allocator.num_free + allocator.num_cached + allocator.num_used == TOTAL
        assert allocator.num_used == len({page for pages, _ in self.holders for page in pages})
        for pages, keys in self.holders:
            assert [self.content[page] for page in pages] == keys


TestAllocation = Allocation.TestCase


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    allocator = PageAllocator(4)
    for keys in ([b"a", b"aa"], [b"b", b"bb"]):
        pages = allocator.acquire((), 2)
        for page, key in zip(pages, keys, strict=True):
            allocator.publish(page, key)
        allocator.release(pages)
    allocator.acquire((), 1)
    assert len(allocator.lookup([b"a", b"aa"])) == 1
    assert len(allocator.lookup([b"b", b"bb"])) == 2

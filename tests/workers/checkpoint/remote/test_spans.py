from hypothesis import given
from hypothesis import strategies as st

from workers.checkpoint.remote.source import Extent, Span, Window, plan_spans

EXTENTS = st.builds(
    lambda file, start, size: Extent(file, start, start + size),
    st.sampled_from("ab"),
    st.integers(0, 600),
    st.integers(0, 150),
)


@given(st.lists(EXTENTS, max_size=30), st.integers(0, 4000), st.integers(0, 500))
def test_spans_hold_each_read_once_and_little_else(extents, size, span_size):
    spans = plan_spans(extents, Window(size=size, span_size=span_size))
    wanted = [number for number, extent in enumerate(extents) if extent.size]
    assert sorted(number for span in spans for number in span.reads) == wanted
    for (file, start, stop), reads in spans:
        inside = [extents[number] for number in reads]
        assert all(e.file == file and start <= e.start and e.stop <= stop for e in inside)
        assert stop - start <= 1.05 * len({at for e in inside for at in range(e.start, e.stop)})
        assert stop - start <= max(span_size, *(e.size for e in inside))
    for number in wanted:
        held = [span.extent.size for span in spans if span.reads[0] <= number <= span.reads[-1]]
        assert sum(held) <= max(size, extents[number].size)


def test_neighbours_in_the_file_are_joined_across_other_reads_and_small_gaps():
    extents = [("a", 104, 200), ("b", 0, 50), ("a", 900, 950), ("a", 0, 100)]
    assert plan_spans([Extent(*each) for each in extents], Window()) == [
        Span(Extent("a", 0, 200), [0, 3]),
        Span(Extent("b", 0, 50), [1]),
        Span(Extent("a", 900, 950), [2]),
    ]

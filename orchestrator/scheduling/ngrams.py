"""Guesses that a sequence goes on as it did the last time that it ended in the same tokens."""

from array import array
from typing import NamedTuple

_ITEM = array("i").itemsize


class Match(NamedTuple):
    end: int  # The tokens before this position equal the sequence's last ones,
    length: int  # this many of them.


def find_match(tokens: "array[int]", sizes: range) -> Match | None:
    """The latest match of the greatest of `sizes` that has one. It reads the tokens once."""
    text, best = tokens.tobytes(), None
    size, limit = sizes.start, len(text) - _ITEM
    while size in sizes and size < len(tokens):
        at = text.rfind(text[-size * _ITEM :], 0, limit)
        if at < 0:
            break
        limit = at + size * _ITEM - 1
        if at % _ITEM:
            continue  # These bytes straddle tokens.
        end = at // _ITEM + size
        while size < min(end, sizes[-1]) and tokens[end - size - 1] == tokens[-size - 1]:
            size += 1
        best, size = Match(end, size), size + 1
    return best


def continuation(tokens: "array[int]", match: Match, count: int) -> list[int]:
    """If it runs into the end of the sequence, it goes round again."""
    known = tokens[match.end : match.end + count]
    return [known[n % len(known)] for n in range(count)]

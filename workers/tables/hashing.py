"""From tokens to the rows of a table. It needs 64-bit integers, so the host does it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workers.tables.row_store import Ids


@dataclass(frozen=True)
class NgramHash:
    """The heads are shared out evenly among the n-grams of two tokens, three, and so on."""

    multipliers: Ids  # For a token, and for each before it.
    sizes: Ids  # Of each head's run of rows.
    offsets: Ids
    eos_id: int

    def rows(self, runs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Ids:
        """[tokens, heads], for runs of tokens that each come with the few before them."""
        depth, joined, places = len(self.multipliers) - 1, list[int](), list[int]()
        for before, tokens in runs:
            joined += [*[self.eos_id] * depth, *before][-depth:]
            places += range(len(joined), len(joined) + len(tokens))
            joined += tokens
        every, at = np.array(joined, np.int64), np.array(places, np.int64)
        mixed, ended, mixes = every[at] * self.multipliers[0], np.zeros(len(at), bool), []
        for back in range(1, depth + 1):
            ended |= every[at - back] == self.eos_id  # Nothing before an end of text is seen.
            mixed = mixed ^ np.where(ended, self.eos_id, every[at - back]) * self.multipliers[back]
            mixes.append(mixed)
        by_head = np.stack(mixes, axis=1).repeat(len(self.sizes) // depth, axis=1)
        rows: Ids = by_head % self.sizes + self.offsets
        return rows

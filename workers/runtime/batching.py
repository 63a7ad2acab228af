"""Turns a step's chunks into the padded arrays of a compiled shape."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.kernels.batch import Batch
from workers.messages import Chunk, StepLimits

Ints = NDArray[np.int32]

_MAPPED_BYTES = 1 << 18


def smallest_fit(sizes: Sequence[int], rows: int) -> int:
    return next(size for size in sizes if size >= rows)


@dataclass(frozen=True)
class BatchShape:
    """A `Batch` crosses to the device as two arrays: the page table, and all else end to end."""

    tokens: int
    seqs: int
    pages_per_seq: int
    rows: int = 0  # Of logits, if that is more than `seqs`.
    adapted: bool = False
    recurrent: bool = False

    @classmethod
    def of(cls, tokens: int, limits: StepLimits) -> "BatchShape":
        seqs, rows = min(tokens, limits.max_num_seqs), min(tokens, limits.max_logit_rows)
        adapted, recurrent = limits.adapter_slots > 0, limits.state_slots > 0
        return cls(tokens, seqs, limits.pages_per_seq, rows, adapted, recurrent)

    @property
    def logit_rows(self) -> int:
        return max(self.seqs, self.rows)

    @property
    def _lengths(self) -> list[int]:
        by_sequence = [self.seqs, self.seqs + 1, self.logit_rows]
        optional = [self.tokens * self.adapted, self.seqs * self.recurrent]
        return [1, 1, *[self.tokens] * 3, *by_sequence, *optional]

    def empty(self) -> tuple[Ints, Ints]:
        shape, size = (self.seqs, self.pages_per_seq), 4 * self.seqs * self.pages_per_seq
        # The table has room for the longest context, and a step writes little of it. Mapped memory
        # costs only what is written, and is aligned, so that a CPU device takes it without a copy.
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > _MAPPED_BYTES else bytearray(size)
        return np.zeros(sum(self._lengths), np.int32), np.ndarray(shape, np.int32, memory)

    def unpack(self, packed: Any, page_table: Any) -> Batch:
        """Views of NumPy arrays, or slices of traced ones."""
        fields, start = [], 0
        for length in self._lengths:
            fields.append(packed[start : start + length])
            start += length
        return Batch._make([*fields, page_table])

    def pack(self, chunks: Sequence[Chunk]) -> tuple[Ints, Ints]:
        packed, table = self.empty()
        view: Any = self.unpack(packed, table)
        token_ids: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        logit_rows: list[int] = []
        kv_lens, ends = [], []
        for sequence, chunk in enumerate(chunks):
            count = len(chunk.token_ids)
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + count)
            sequences += [sequence] * count
            logit_rows += range(len(token_ids) - chunk.logit_rows, len(token_ids))
            kv_lens.append(chunk.start + count)
            ends.append(len(token_ids))
            pages = np.frombuffer(chunk.pages, np.int32)
            table[sequence, : len(pages)] = pages

        tokens = view.num_tokens[0] = len(token_ids)
        seqs = view.num_seqs[0] = len(chunks)
        view.token_ids[:tokens] = token_ids
        view.positions[:tokens] = positions
        view.sequences[:tokens] = sequences
        view.kv_lens[:seqs] = kv_lens
        view.query_starts[1 : seqs + 1] = ends
        view.query_starts[seqs + 1 :] = tokens
        view.logit_rows[: len(logit_rows)] = logit_rows
        if self.recurrent:
            view.state_slots[:seqs] = [chunk.state_slot or 0 for chunk in chunks]
        if self.adapted:
            view.adapters[:] = -1
            view.adapters[:tokens] = adapter_slots(chunks)[sequences]
        return packed, table


def adapter_slots(chunks: Sequence[Chunk]) -> Ints:
    return np.array([-1 if c.adapter_slot is None else c.adapter_slot for c in chunks], np.int32)

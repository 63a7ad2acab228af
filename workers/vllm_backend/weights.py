"""Describes a vLLM model's parameters in our loader's terms, from the copies that fill them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from workers.errors import CheckpointError
from workers.specs.tensors import Axis, Cut, ExpertFeatures, Features, Tensor, Vocabulary
from workers.vllm_backend import modules
from workers.vllm_backend.recording import Copy


class Describer:
    """Each method gives a parameter's parts, and notes in `cuts` how they lie in stored tensors."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self.cuts: dict[str, list[Cut]] = defaultdict(list)

    def flat(self, name: str, size: int, copies: Sequence[Copy]) -> tuple[Tensor, ...]:
        """Any parameter that torchax uses as it is: a vector to us, and whole on every device."""
        lengths = [math.prod(copy.shape) for copy in copies]
        _check_covered(name, copies, size)
        if not all(map(_is_contiguous, copies)):
            raise _rearranged(name)
        return tuple(
            Tensor(self._cut(copy, (length,), copy.offset), (Features(length),))
            for copy, length in zip(copies, lengths, strict=True)
        )

    def matrix(
        self, name: str, module: Any, cut: modules.Cut, copies: Sequence[Copy]
    ) -> tuple[Tensor, ...]:
        rows, columns = module.weight.shape
        if cut == "vocabulary":
            rows = module.num_embeddings  # The rest is vLLM's padding.
        _check_covered(name, copies, rows * columns)
        parts = []
        for copy in copies:
            count = math.prod(copy.shape) // columns
            outputs: Axis = Features(count, split=cut == "columns")
            axes = (
                Vocabulary(count) if cut == "vocabulary" else outputs,
                Features(columns, cut == "rows"),
            )
            parts.append(Tensor(self._rows(name, copy, count, columns), axes))
        return tuple(parts)

    def experts(
        self, name: str, shape: Sequence[int], copies: Sequence[Copy]
    ) -> tuple[Tensor, ...]:
        count, rows, columns = shape
        _check_covered(name, copies, count * rows * columns)
        down = name.endswith("w2_weight")
        inner = ExpertFeatures(columns if down else rows // 2, experts=count)
        axes = (Features(rows), inner) if down else (inner, Features(columns))
        each = 1 if down else 2
        copies = [piece for copy in copies for piece in _matrices(copy, (rows // each, columns))]
        if len(copies) != count * each:
            raise _rearranged(name)
        return tuple(
            Tensor(self._of_experts(name, copies[part::each], part), axes) for part in range(each)
        )

    def _of_experts(self, name: str, copies: Sequence[Copy], part: int) -> str:
        """A name with {} for the expert's number."""
        pairs = zip(copies[0].source.split("."), copies[-1].source.split("."), strict=True)
        template = ".".join(first if first == last else "{}" for first, last in pairs)
        if "{}" not in template:
            template = f"{template.removesuffix('.weight')}.{{}}[{part}].weight"
        elif any(self._shapes.get(template.format(n)) != c.shape for n, c in enumerate(copies)):
            template = f"{template.removesuffix('.weight')}[{part}].weight"
        for expert, copy in enumerate(copies):
            self._rows(name, copy, copy.shape[0], copy.shape[1], called=template.format(expert))
        return template

    def _rows(self, name: str, copy: Copy, rows: int, columns: int, called: str = "") -> str:
        if rows * columns != math.prod(copy.shape):
            raise _rearranged(name)
        if _is_contiguous(copy):
            return self._cut(copy, (rows, columns), copy.offset, called=called)
        width = self._shapes[copy.source][-1]
        if (copy.shape, copy.strides) != ((rows, columns), (1, width)):
            raise _rearranged(name)
        column = copy.offset % width
        return self._cut(copy, (rows, columns), copy.offset - column, (width, column), called)

    def _cut(
        self,
        copy: Copy,
        shape: tuple[int, ...],
        start: int,
        turned: tuple[int, int] | None = None,
        called: str = "",
    ) -> str:
        cuts = self.cuts[copy.source]
        if not called:
            module, _, leaf = copy.source.rpartition(".")
            whole = math.prod(shape) == math.prod(self._shapes[copy.source]) and not cuts
            called = copy.source if whole else f"{module}[{len(cuts)}].{leaf}"
        cuts.append(Cut(called, shape, start, turned))
        return called


def _matrices(copy: Copy, shape: tuple[int, int]) -> list[Copy]:
    """One copy may bring several experts, or gate and up together."""
    if len(copy.shape) < 2 or copy.shape[-1] != shape[1] or copy.shape[-2] % shape[0]:
        return []
    experts, stride = (copy.shape[0], copy.strides[0]) if len(copy.shape) == 3 else (1, 0)
    return [
        copy._replace(
            shape=shape,
            offset=copy.offset + expert * stride + top * copy.strides[-2],
            strides=copy.strides[-2:],
        )
        for expert in range(experts)
        for top in range(0, copy.shape[-2], shape[0])
    ]


def _is_contiguous(copy: Copy) -> bool:
    return copy.strides == tuple(math.prod(copy.shape[n + 1 :]) for n in range(len(copy.shape)))


def _check_covered(name: str, copies: Sequence[Copy], size: int) -> None:
    ends = [0, *accumulate(math.prod(copy.shape) for copy in copies)]
    if [*(copy.start for copy in copies), size] != ends:
        some = f"; it has only {', '.join(copy.source for copy in copies[:6])}" * bool(copies)
        raise CheckpointError(f"the checkpoint lacks tensors for vLLM's {name}{some}")


def _rearranged(name: str) -> CheckpointError:
    return CheckpointError(f"vLLM rearranges {name} while loading, in a way that Sliceway cannot")

"""Describes a vLLM model's parameters in our loader's terms.

It watches vLLM load tensors that have shapes but no values. So vLLM's own `load_weights` decides
the names, fusions and transposes, and our loader moves the bytes: each host reads only its share,
and no weight is ever a torch tensor.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from workers.errors import CheckpointError
from workers.specs.tensors import Axis, Cut, ExpertFeatures, Features, Tensor, Vocabulary

Split = Literal["columns", "rows", "whole", "vocabulary"]

_FORWARDS: dict[object, Split] = {
    linear.ColumnParallelLinear.forward: "columns",
    linear.RowParallelLinear.forward: "rows",
    linear.ReplicatedLinear.forward: "whole",
}
_GATES = re.compile(r"\.(\w*gate|router)$")
_BLIND = (torch.ops.aten.fill_, torch.ops.aten.zero_, torch.ops.aten.empty_like)


def cut_of(name: str, module: nn.Module, vocab_size: int) -> Split | None:
    """How a module's matrix is cut over devices. None leaves it to torchax, weights and all.

    That is so for a layer with a `forward` of its own, and for routers, which are never quantized.
    """
    if isinstance(module, VocabParallelEmbedding):
        return "vocabulary" if module.num_embeddings == vocab_size else None
    cut = _FORWARDS.get(type(module).forward)
    if cut == "whole" and _GATES.search(name):
        return None
    return "whole" if cut and module.disable_tp else cut


def layer_of(name: str) -> int | None:
    """A module's layer: the first number in its name, as in vLLM itself."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


class Copy(NamedTuple):
    """Elements of a stored tensor that go to a parameter. Axes of length one are left out."""

    start: int  # Where they begin in the parameter, in which they lie side by side.
    shape: tuple[int, ...]
    source: str
    offset: int  # Where they begin in the stored tensor.
    strides: tuple[int, ...]  # There.


def memory_of(tensor: torch.Tensor) -> int:
    """The id of a tensor's storage, which all of its views share."""
    return int(tensor.untyped_storage()._cdata)


def record_loading(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]]
) -> dict[int, list[Copy]]:
    """The copies into each of the model's tensors, by `memory_of` and in order of place."""
    stored = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with _Recorder(model, stored) as recorder, torch.no_grad():
        model.load_weights(iter(stored.items()))
    return {memory: sorted(copies.values()) for memory, copies in recorder.copies.items()}


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, stored: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._sources = {memory_of(tensor): name for name, tensor in stored.items()}
        own = (*model.named_parameters(), *model.named_buffers())
        self._targets = {memory_of(tensor): name for name, tensor in own}
        self.copies: dict[int, dict[int, Copy]] = defaultdict(dict)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and memory_of(args[1]) in self._sources:
            self._note(*args[:2])
            return args[0]
        # Zeros are padding, or else leave a gap that is reported.
        if not (func.is_view or func.overloadpacket in _BLIND):
            for tensor in tree_leaves(args):
                if isinstance(tensor, torch.Tensor) and (name := self._name(tensor)):
                    raise _altered(name)
        return func(*args, **kwargs or {})

    def _name(self, tensor: torch.Tensor) -> str | None:
        return self._sources.get(memory_of(tensor)) or self._targets.get(memory_of(tensor))

    def _note(self, target: torch.Tensor, values: torch.Tensor) -> None:
        source = self._sources[memory_of(values)]
        memory = memory_of(target)
        target = target.squeeze()
        values = values.squeeze()
        if not target.is_contiguous() or target.shape != values.shape:
            raise _altered(source)
        start = int(target.storage_offset())
        self.copies[memory][start] = Copy(
            start, tuple(values.shape), source, int(values.storage_offset()), values.stride()
        )


def _altered(name: str) -> CheckpointError:
    return CheckpointError(
        f"vLLM computes with {name} while loading; Sliceway only cuts, joins and transposes"
    )


class Describer:
    """Each method gives a parameter's parts, and notes in `cuts` how they lie in stored tensors."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self.cuts: dict[str, list[Cut]] = defaultdict(list)

    def flat(self, name: str, size: int, copies: Sequence[Copy]) -> tuple[Tensor, ...]:
        """The parts of a parameter that torchax uses as it is: a vector, whole on every device."""
        lengths = [math.prod(copy.shape) for copy in copies]
        _check_covered(name, copies, size)
        if not all(map(_is_contiguous, copies)):
            raise _rearranged(name)
        return tuple(
            Tensor(self._cut(copy, (length,), copy.offset), (Features(length),))
            for copy, length in zip(copies, lengths, strict=True)
        )

    def matrix(
        self, name: str, module: Any, cut: Split, copies: Sequence[Copy]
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
    """Splits a copy into matrices: it may bring several experts, or gate and up together."""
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

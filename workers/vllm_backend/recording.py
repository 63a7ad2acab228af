"""Learns where vLLM puts each tensor, by watching it load tensors that have shapes but no values.

So vLLM's own `load_weights` decides the names, fusions and transposes, and our loader moves the
bytes: each host reads only its share, and no weight is ever a torch tensor.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workers.errors import CheckpointError

_BLIND = (torch.ops.aten.fill_, torch.ops.aten.zero_, torch.ops.aten.empty_like)


class Copy(NamedTuple):
    """Elements of a stored tensor that go to a parameter. Axes of length one are left out."""

    start: int  # Where they begin in the parameter, in which they lie side by side.
    shape: tuple[int, ...]
    source: str
    offset: int  # Where they begin in the stored tensor.
    strides: tuple[int, ...]  # There.


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor."""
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
        source, memory = self._sources[memory_of(values)], memory_of(target)
        target, values = target.squeeze(), values.squeeze()
        if not target.is_contiguous() or target.shape != values.shape:
            raise _altered(source)
        start, offset = int(target.storage_offset()), int(values.storage_offset())
        self.copies[memory][start] = Copy(
            start, tuple(values.shape), source, offset, values.stride()
        )


def _altered(name: str) -> CheckpointError:
    return CheckpointError(
        f"vLLM computes with {name} while loading; Sliceway only cuts, joins and transposes"
    )

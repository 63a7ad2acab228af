"""Puts JAX's arrays in the place of a torch model's tensors, for the length of a trace."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn


class Holder(NamedTuple):
    """A place that refers to a tensor. A tensor may have several."""

    table: MutableMapping[str, Any]
    leaf: str
    name: str


def holders(model: nn.Module) -> Iterator[Holder]:
    """Parameters, buffers, and tensors that are plain attributes of modules or of their routers."""
    for prefix, module in model.named_modules():
        router = getattr(getattr(module, "router", None), "__dict__", {})
        for table in (module._parameters, module._buffers, vars(module), router):
            for leaf, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield Holder(table, leaf, f"{prefix}.{leaf}".lstrip("."))


@contextmanager
def bound(places: list[Holder], replacements: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """`replacements` goes by the `id` of what is there now.

    Every place gets its tensor back, so that nothing which the model keeps can leak a tracer.
    """
    before = [place.table[place.leaf] for place in places]
    for place, tensor in zip(places, before, strict=True):
        place.table[place.leaf] = replacements.get(id(tensor), tensor)
    try:
        yield
    finally:
        for place, tensor in zip(places, before, strict=True):
            place.table[place.leaf] = tensor

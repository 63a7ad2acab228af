"""The other names under which a model's tensors come, and the tensors that it has no use for.

Some checkpoints, and transformers' `state_dict`, stack all of a layer's experts in one tensor. We
cut those up, so that a model has the same tensors, and the same fingerprint, in either form.
"""

import re
from typing import NamedTuple

from workers.specs.config import ModelConfig

_MIXTURE = re.compile(r"(model\.layers\.\d+)\.(?:mlp|block_sparse_moe)\.(.+)")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
# Which of gate, up and down each expert has in the tensor, one above the other.
_STACKS = {
    "experts.gate_up_proj": slice(0, 2),
    "input_linear.weight": slice(0, 2),
    "experts.down_proj": slice(2, 3),
    "output_linear.weight": slice(2, 3),
}
# Old checkpoints saved rotary buffers, which follow from the config. Fixed scales for activations
# are not needed either, since those are scaled token by token.
_UNUSED = re.compile(
    r"rotary_emb\..*(inv_freq|cos_cached|sin_cached)$"
    r"|\.((input|activation|q|prob)_scale|input_scale_ub)$"
)


class Cut(NamedTuple):
    """One of our tensors, as some rows of the one that came."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None  # Its place on the first axis, if that stacks experts.
    top: int = 0


def cuts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> list[Cut]:
    if _UNUSED.search(name):
        return []
    if (experts := config.experts) is None or not (match := _MIXTURE.fullmatch(name)):
        return [Cut(name, shape)]
    module, rest = f"{match[1]}.{experts.module}", match[2]
    if rest in _ROUTERS:
        return [Cut(f"{module}.{experts.router}.weight", shape)]
    projections = experts.projections[_STACKS.get(rest, slice(0))]
    if not projections or len(shape) != 3 or shape[1] % len(projections):
        return [Cut(name, shape)]
    rows = shape[1] // len(projections)
    return [
        Cut(f"{module}.experts.{expert}.{projection}.weight", (rows, shape[2]), expert, n * rows)
        for expert in range(shape[0])
        for n, projection in enumerate(projections)
    ]

"""The other names under which a model's tensors come, and the tensors that it has no use for.

Some checkpoints, and transformers' `state_dict`, stack all of a layer's experts in one tensor. We
cut those up, so that a model has the same tensors, and the same fingerprint, in either form.
"""

import math
import re
from collections.abc import Sequence

from workers.errors import CheckpointError
from workers.specs.config import Hybrid, ModelConfig, VllmModel
from workers.specs.tensors import Axis, Cut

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
# are not needed either, since those are scaled token by token. compressed-tensors may save zero
# points even for the symmetric schemes that we take, where they are zero.
_UNUSED = re.compile(
    r"rotary_emb\..*(inv_freq|cos_cached|sin_cached)$"
    r"|\.((input|activation|q|prob)_scale|input_scale_ub)$"
    r"|\.([qkv]|weight|input|output)_zero_point$"
)
_BESIDE_THE_TEXT_MODEL = ("model.visual.", "visual.", "mtp.", "model.mtp.")
_SCALES = re.compile(r"(.*)\.(weight_scale(_inv)?|[kv]_scale|kv_scale|output_scale)")


def is_weight(name: str) -> bool:
    """And neither a scale nor a tensor that is of no use."""
    return not (_UNUSED.search(name) or _SCALES.fullmatch(name))


def our_names(config: ModelConfig, name: str) -> list[str]:
    """Of the tensors that the one of this name holds."""
    shape: tuple[int, ...] = (Axis.EXPERTS.size(config), 2, 1)  # Any stack's will do.
    if config.vllm is not None and name in config.vllm.cuts:
        shape, _ = config.vllm.cuts[name]
    return [cut.name for cut in cuts(config, name, shape)]


def cuts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Sequence[Cut]:
    if _UNUSED.search(name):
        return []
    if config.vllm is not None:
        return _as_vllm_cuts(config, config.vllm, name, shape)
    if config.eagle is not None:
        return _as_eagle_cuts(name, shape)
    if config.hybrid is not None:
        name = name.replace("model.language_model.", "model.", 1)
        if (found := _as_hybrid_cuts(config, config.hybrid, name, shape)) is not None:
            return found
    if (experts := config.experts) is None or not (match := _MIXTURE.fullmatch(name)):
        return [Cut(name, shape)]
    module, rest = f"{match[1]}.{experts.module}", match[2]
    if rest in _ROUTERS:
        return [Cut(f"{module}.{experts.router}.weight", shape)]
    # A stack's scales are stacked alike, and are cut in the same way.
    stack, is_scale, inverse = rest.partition("_scale")
    leaf = "weight" + is_scale + inverse
    projections = experts.projections[_STACKS.get(stack, slice(0))]
    if not projections or len(shape) != 3 or shape[1] % len(projections):
        return [Cut(name, shape)]
    stored = config.quantization.stored
    if is_scale and stored and len(projections) > 1 and experts.mlp_size % (stored.block[0] or 1):
        raise CheckpointError(
            f"{match[1]}'s experts would have to be cut through their blocks of fp8"
        )
    own = (shape[1] // len(projections), shape[2])
    names = (f"{module}.experts.{e}.{each}.{leaf}" for e in range(shape[0]) for each in projections)
    return [Cut(each, own, number * math.prod(own)) for number, each in enumerate(names)]


def _as_hybrid_cuts(
    config: ModelConfig, hybrid: Hybrid, name: str, shape: tuple[int, ...]
) -> Sequence[Cut] | None:
    """None if there is nothing special about the tensor."""
    if name.startswith(_BESIDE_THE_TEXT_MODEL):
        return []
    module, _, leaf = name.rpartition(".")
    if name.endswith(("ple.conv1d.weight", "ngram_embedding.weight_scale")):
        return [Cut(name, (math.prod(shape),))]
    if not module.endswith(("linear_attn.in_proj_qkv", "linear_attn.conv1d")):
        return None
    sizes, stored = (
        [heads.size(config) for heads in hybrid.delta_net.qkv],
        config.quantization.stored,
    )
    if leaf != "weight" and stored:
        if (block := stored.block[0]) is None:
            return [Cut(f"{module}[{n}].{leaf}", shape) for n in range(len(sizes))]
        if sizes[0] % block:
            raise CheckpointError(f"{module} would have to be cut through its blocks of fp8")
        sizes = [-(-size // block) for size in sizes]
    if shape[:1] != (sum(sizes),):
        raise CheckpointError(f"{name} is {list(shape)}, but should have {sum(sizes)} rows")
    width, found = math.prod(shape[1:]), list[Cut]()
    for number, rows in enumerate(sizes):
        own = (rows * width,) if module.endswith("conv1d") else (rows, *shape[1:])
        found.append(Cut(f"{module}[{number}].{leaf}", own, sum(sizes[:number]) * width))
    return found


def _as_eagle_cuts(name: str, shape: tuple[int, ...]) -> Sequence[Cut]:
    if name == "t2d":  # It says which tokens the head has, which follows from d2t.
        return []
    if name != "d2t" and not name.startswith(("lm_head.", "model.")):
        name = "model." + name
    return [Cut(name.replace(".midlayer.", ".layers.0."), shape)]


def _as_vllm_cuts(
    config: ModelConfig, model: VllmModel, name: str, shape: tuple[int, ...]
) -> Sequence[Cut]:
    if name in model.cuts:
        expected, found = model.cuts[name]
        if shape != expected:
            raise CheckpointError(f"{name} is {list(shape)}, not {list(expected)}")
        return found
    stored, match = config.quantization.stored, _SCALES.fullmatch(name)
    if not (stored and match and match[2].startswith("weight")):
        return [Cut(name, shape)]
    # A matrix's scales are cut as the matrix is.
    _, matrices = model.cuts.get(f"{match[1]}.weight", ((), (Cut(f"{match[1]}.weight", (1, 1)),)))
    block, scales = stored.block[0], []
    for matrix in matrices:
        own = Cut(matrix.name.removesuffix("weight") + match[2], shape)
        top = matrix.start // matrix.shape[-1]
        if matrix.turned or top % (block or 1):
            raise CheckpointError(f"{match[1]} would have to be cut through its blocks of fp8")
        if block and len(matrices) > 1:
            rows, rest = -(-matrix.shape[0] // block), shape[1:]
            own = Cut(own.name, (rows, *rest), top // block * math.prod(rest))
        scales.append(own)
    return scales

"""The other names under which a model's tensors come, and the tensors that it has no use for."""

import math
import re
from collections.abc import Sequence

from workers.errors import CheckpointError
from workers.specs.config import ModelConfig, VllmModel
from workers.specs.tensors import Cut

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# A wrapper, which has a vision tower too, keeps the text model under one of these.
_WRAPPERS = re.compile(r"^(?:language_model\.|(model\.)language_model\.)")
BESIDE_THE_TEXT_MODEL = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.")
# Old checkpoints saved rotary buffers, which follow from the config. Fixed scales for activations
# are not needed either, since those are scaled token by token. compressed-tensors may save zero
# points even for the symmetric schemes that we take, where they are zero.
_UNUSED = re.compile(
    r"rotary_emb\..*(inv_freq|cos_cached|sin_cached)$"
    r"|\.((input|activation|q|prob)_scale|input_scale_ub)$"
    r"|\.([qkv]|weight|input|output)_zero_point$"
)
_SCALES = re.compile(r"(.*)\.(weight_scale(_inv)?|[kv]_scale|kv_scale|output_scale)")


def is_weight(name: str) -> bool:
    """Whether the tensor is neither a scale nor one that is of no use."""
    return not (_UNUSED.search(name) or _SCALES.fullmatch(name))


def unwrapped(name: str) -> str:
    """The name of a wrapper's tensor or module, as the text model alone would have it."""
    return _WRAPPERS.sub(r"\1", name)


def cuts(config: ModelConfig, name: str, shape: tuple[int, ...] | None = None) -> Sequence[Cut]:
    """Our tensors within the stored one of this name. Without a shape, only names are right."""
    if _UNUSED.search(name):
        return []
    if config.vllm is not None:
        return _as_vllm_cuts(config, config.vllm, name, shape)
    if config.eagle is not None:
        return _as_eagle_cuts(name, shape or ())
    if BESIDE_THE_TEXT_MODEL.match(name := unwrapped(name)):
        return []
    if (match := _IN_A_LAYER.fullmatch(name)) and (layer := int(match[1])) < config.num_layers:
        for block in config.layers[layer].blocks:
            if found := block.cuts(config.describer(layer), match[2], shape):
                return found
    return [Cut(name, shape or ())]


def _as_eagle_cuts(name: str, shape: tuple[int, ...]) -> Sequence[Cut]:
    if name == "t2d":  # It says which tokens the head has, which follows from d2t.
        return []
    if name != "d2t" and not name.startswith(("lm_head.", "model.")):
        name = "model." + name
    return [Cut(name.replace(".midlayer.", ".layers.0."), shape)]


def _as_vllm_cuts(
    config: ModelConfig, model: VllmModel, name: str, shape: tuple[int, ...] | None
) -> Sequence[Cut]:
    if name in model.cuts:
        expected, found = model.cuts[name]
        if shape is not None and shape != expected:
            raise CheckpointError(f"{name} is {list(shape)}, not {list(expected)}")
        return found
    shape = shape or ()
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

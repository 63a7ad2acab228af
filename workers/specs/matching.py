"""Matches a checkpoint's tensors with a config: their other names, and what they add to it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.checkpoint.reader import STORED_DTYPES, StoredTensor
from workers.errors import CheckpointError
from workers.specs.config import EMBEDDING_TENSOR, HEAD_TENSOR, ModelConfig, VllmModel
from workers.specs.layout import HEAD_MODULE, end_parameters, layer_parameters, stage_tensors
from workers.specs.mixers import AttentionSpec, KvScaleNames
from workers.specs.tables import Stored, match_tables
from workers.specs.tensors import STORED_FP8, Cut, Features, Tensor

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# A wrapper, which has a vision tower too, keeps the text model under one of these.
_WRAPPERS = re.compile(r"^(?:language_model\.|(model\.)language_model\.)")
BESIDE_THE_TEXT_MODEL = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|(multi_modal|mm)_projector|mtp)\."
)
# Old checkpoints saved rotary buffers, which follow from the config. Fixed scales for activations
# are not needed either, since those are scaled token by token. compressed-tensors may save zero
# points even for the symmetric schemes that we take, where they are zero.
_UNUSED = re.compile(
    r"rotary_emb\..*(inv_freq|cos_cached|sin_cached)$"
    r"|\.((input|activation|q|prob)_scale|input_scale_ub)$"
    r"|\.([qkv]|weight|input|output)_zero_point$"
)
# Published checkpoints in fp8 leave these wide, without always saying so.
_ALWAYS_WIDE = ("indexer.weights_proj", "eh_proj")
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
    ours = _as_mtp_name(config, unwrapped(name)) if config.is_mtp else unwrapped(name)
    if ours is None or BESIDE_THE_TEXT_MODEL.match(ours):
        return []
    if match := _IN_A_LAYER.fullmatch(ours):
        layer = int(match[1])
        if config.mtp and 0 <= layer - config.num_layers < config.mtp.extra_layers:
            return []
        for block in config.layers[layer].blocks if layer < config.num_layers else ():
            if (found := block.cuts(config.describer(layer), match[2], shape)) is not None:
                return found
    return [Cut(ours, shape or ())]


def _as_mtp_name(config: ModelConfig, name: str) -> str | None:
    for stored, ours in config.mtp.renames if config.mtp else ():
        if name.startswith(stored):
            return ours and ours + name.removeprefix(stored)
    return None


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


_KV_SCALES = [
    ("self_attn.k_scale", "self_attn.v_scale"),
    ("self_attn.k_proj.k_scale", "self_attn.v_proj.v_scale"),
    ("self_attn.k_proj.output_scale", "self_attn.v_proj.output_scale"),
    ("self_attn.kv_scale", "self_attn.kv_scale"),
]


def match_checkpoint(config: ModelConfig, listed: Stored) -> tuple[ModelConfig, Stored]:
    """The config as the headers complete it, and its tensors by our names for them."""
    every = _by_our_names(config, listed)
    config, of_tables = match_tables(config, every)
    stored = {name: tensor for name, tensor in every.items() if name not in of_tables}
    config = _bind_scale_name(_bind_kv_scales(_bind_tied_tensors(config, stored), stored), stored)

    def is_fp8(matrix: Tensor) -> bool:
        found = stored.get(matrix.name.format(0))
        return found is not None and found.dtype in STORED_FP8

    config = _bind_fp8(config, is_fp8)
    wanted = {t.name: t for t in stage_tensors(config, range(config.num_layers))}
    found = [(wanted[name], stored[name]) for name in wanted if name in stored]
    faults = {
        "missing tensors": [name for name in wanted if name not in stored],
        "unexpected tensors": sorted(name for name in stored if name not in wanted),
        "wrong shapes": [shape_fault(tensor, own.shape) for tensor, own in found],
        "wrong dtypes": [dtype_fault(tensor, own.dtype) for tensor, own in found],
    }
    if report := [f"{kind}: {some(items)}" for kind, items in faults.items() if any(items)]:
        raise CheckpointError(
            f"the checkpoint does not match its {config.architecture} config. {'. '.join(report)}"
        )
    return config, every


def without_headers(config: ModelConfig, is_fp8: Callable[[str], bool]) -> ModelConfig:
    """The config as config.json alone completes it. `is_fp8` takes a module's name."""

    def is_narrow(matrix: Tensor) -> bool:
        module = matrix.module.format(0).partition("[")[0]
        if matrix.is_router or module.endswith(_ALWAYS_WIDE):
            return False
        renames = config.mtp.renames if config.mtp and config.is_mtp else ()
        stored = (
            old + module.removeprefix(new) for old, new in renames if new and module.startswith(new)
        )
        return is_fp8(next(stored, module))

    return _bind_fp8(config, is_narrow)


def shape_fault(tensor: Tensor, shape: tuple[int, ...]) -> str:
    wanted = tensor.shape
    if shape == wanted:
        return ""
    # Tools differ in the axes of length one that they give to scales.
    if tensor.block and [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
        return ""
    return f"{tensor.name} is {list(shape)}, not {list(wanted)}"


def dtype_fault(tensor: Tensor, dtype: str) -> str:
    allowed = tensor.dtypes
    return "" if dtype in allowed else f"{tensor.name} is {dtype}, not {' or '.join(allowed)}"


def some(items: list[str], shown: int = 6) -> str:
    items = [item for item in items if item]
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return "; ".join(items[:shown]) + rest


def _by_our_names(config: ModelConfig, listed: Stored) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for name, tensor in listed.items():
        for cut in cuts(config, name, tensor.shape):
            if cut.name in stored:
                raise CheckpointError(f"the checkpoint holds {cut.name} twice, once as {name}")
            item = STORED_DTYPES[tensor.dtype].itemsize if tensor.dtype in STORED_DTYPES else 0
            offset = tensor.offset + cut.start * item
            stored[cut.name] = replace(tensor, shape=cut.shape, offset=offset, turned=cut.turned)
    return stored


def _bind_tied_tensors(config: ModelConfig, stored: Stored) -> ModelConfig:
    """Ties the head as transformers does: only if just one of the two tensors is stored."""
    if config.head_tensor != config.embedding_tensor or HEAD_TENSOR not in stored:
        return config
    embedding = EMBEDDING_TENSOR if EMBEDDING_TENSOR in stored else HEAD_TENSOR
    return replace(config, embedding_tensor=embedding, head_tensor=HEAD_TENSOR)


def _bind_kv_scales(config: ModelConfig, stored: Stored) -> ModelConfig:
    layer = min(config.blocks(AttentionSpec), default=0)
    for keys, values in _KV_SCALES:
        if first := stored.get(f"model.layers.{layer}.{keys}"):
            names = KvScaleNames(keys, values, math.prod(first.shape) > 1)
            return config.with_blocks(AttentionSpec, kv_scales=names)
    return config


def _bind_scale_name(config: ModelConfig, stored: Stored) -> ModelConfig:
    """Finds what fp8's scales are called. Tools with the same `quant_method` differ in it."""
    narrow = next((name for name, tensor in stored.items() if tensor.dtype in STORED_FP8), None)
    if narrow is None:
        return config
    if (fp8 := config.quantization.stored) is None:
        raise CheckpointError(
            f"{narrow} is in fp8, but config.json has no quantization_config to say how it is "
            "scaled. ModelOpt's checkpoints, which have hf_quant_config.json, are not supported."
        )
    names = (f"weight{suffix}" for suffix in ("_scale", "_scale_inv") if narrow + suffix in stored)
    fp8 = replace(fp8, scale_name=next(names, fp8.scale_name))
    return replace(config, quantization=replace(config.quantization, stored=fp8))


def _bind_fp8(config: ModelConfig, is_fp8: Callable[[Tensor], bool]) -> ModelConfig:
    if (stored := config.quantization.stored) is None:
        return config
    matrices = [Tensor(f"{HEAD_MODULE}.weight", (config.vocabulary, Features(config.hidden_size)))]
    projections = end_parameters(config)[0] if config.is_mtp else ()
    for parameters in (projections, *layer_parameters(config)):
        matrices += (part for each in parameters if each.is_matrix for part in each.parts)
    # A checkpoint that was widened again may have kept its quantization_config.
    modules = frozenset(matrix.module for matrix in matrices if is_fp8(matrix))
    bound = replace(stored, modules=modules) if modules else None
    return replace(config, quantization=replace(config.quantization, stored=bound))

"""Reads the `quantization_config` of a checkpoint that is in fp8 already."""

import re
from collections.abc import Callable, Iterable

import msgspec

from workers.errors import CheckpointError
from workers.specs.hub_config import Count, Raw, read_keys
from workers.specs.quantization import StoredFp8

_PER_CHANNEL, _PER_TENSOR = (1, None), (None, None)
# As tools spell it. e4m3fnuz is another format, with other values for the same bits.
_E4M3 = re.compile(r"(torch\.)?((float8|fp8|f8)_)?e4m3(fn)?", re.IGNORECASE)


class _Weights(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    symmetric: bool = True
    block_structure: tuple[Count, Count] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    targets: list[str] = []


class _KvCache(msgspec.Struct):
    symmetric: bool = True


class _Described(msgspec.Struct):
    quant_method: str | None = None
    quant_algo: str | None = None  # All that ModelOpt says.
    fmt: str | None = None
    weight_block_size: tuple[Count, Count] | None = None
    config_groups: dict[str, _Group] | None = None
    kv_cache_scheme: _KvCache | str | None = None  # ModelOpt gives a name.
    # Each tool has its own name for the modules that it left alone.
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    modules_to_convert: list[str] | None = None  # Tables, which are otherwise left alone.


def read_stored_fp8(raw: Raw) -> StoredFp8 | None:
    """The checkpoint's fp8 format, if it has one. Its `modules` are yet to be filled in."""
    if (described := _described(raw)) is None:
        return None
    method = described.quant_method
    if method == "fbgemm_fp8":
        return StoredFp8("weight_scale", _PER_CHANNEL)
    if method == "fp8" and described.fmt and not _E4M3.fullmatch(described.fmt):
        raise _refusal(f"fp8 in the format {described.fmt}")
    if method == "fp8" and described.weight_block_size:
        return StoredFp8("weight_scale_inv", described.weight_block_size)
    if method == "fp8":
        return StoredFp8("weight_scale", _PER_TENSOR)
    if method != "compressed-tensors":
        raise _refusal(method or ("modelopt" if described.quant_algo else "unnamed"))

    if isinstance(described.kv_cache_scheme, _KvCache) and not described.kv_cache_scheme.symmetric:
        raise _refusal("compressed-tensors with an asymmetric KV cache")
    kinds = {group.weights for group in (described.config_groups or {}).values() if group.weights}
    if not kinds:
        return None  # It has only scales for the KV cache.
    if len(kinds) > 1:
        raise _refusal("compressed-tensors with several schemes")
    weights = kinds.pop()
    blocks = {"channel": _PER_CHANNEL, "tensor": _PER_TENSOR, "block": weights.block_structure}
    block = blocks.get(weights.strategy or "")
    if (weights.type, weights.num_bits, weights.symmetric) != ("float", 8, True) or not block:
        raise _refusal(
            f"compressed-tensors, {weights.type}{weights.num_bits} by {weights.strategy}"
        )
    return StoredFp8("weight_scale", block)


def said_to_be_fp8(raw: Raw) -> Callable[[str], bool]:
    """A test of whether the config calls a module fp8. The tensors' headers know better."""
    told = _described(raw) or _Described()
    names = (told.ignore or []) + (told.ignored_layers or []) + (told.modules_to_not_convert or [])
    groups = (told.config_groups or {}).values()
    targets = [name for group in groups for name in group.targets]
    chosen = _any_of(["re:"] if "Linear" in targets or not targets else targets)
    ignored = _any_of(["lm_head", *names])

    def is_fp8(module: str) -> bool:
        forms = _forms(module)
        return any(map(chosen.fullmatch, forms)) and not any(map(ignored.fullmatch, forms))

    return is_fp8


def table_said_to_be_fp8(raw: Raw, module: str) -> bool:
    named = _any_of((_described(raw) or _Described()).modules_to_convert or [])
    return any(map(named.fullmatch, _forms(module))) and said_to_be_fp8(raw)(module)


def _forms(module: str) -> tuple[str, ...]:
    """A module's name in the text model, and in each kind of wrapper."""
    return module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}"


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    patterns = (
        f"{name[3:]}.*" if name.startswith("re:") else rf"(.*\.)?{re.escape(name)}(\..*)?"
        for name in names
    )
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
    except re.error as error:
        raise CheckpointError(f"config.json: a pattern of modules is misspelt: {error}") from error


def _described(raw: Raw) -> _Described | None:
    given = raw.get("quantization_config") or raw.get("compression_config")
    return read_keys(given, _Described, "config.json: quantization_config") if given else None


def _refusal(scheme: str) -> CheckpointError:
    return CheckpointError(
        f"config.json: quantized checkpoints ({scheme}) are not supported. Use one whose "
        "quant_method is fp8, fbgemm_fp8 or compressed-tensors with fp8 weights; or the model's "
        "bf16 weights with --quantization."
    )

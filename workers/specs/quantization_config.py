"""Reads what is to be quantized: --quantization, and a checkpoint's `quantization_config`."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from workers.errors import CheckpointError, LayoutError
from workers.specs.backends import FP8, QType
from workers.specs.config import ModelConfig
from workers.specs.hub_config import Count, Raw, read_keys
from workers.specs.layout import HEAD_MODULE, stage_parameters
from workers.specs.quantization import Rule, Scheme, StoredFp8, module_path

PRESETS = {
    "int8": Scheme("int8"),
    "fp8": Scheme(FP8),
    "int8_w8a8": Scheme("int8", activations=True),
    "fp8_w8a8": Scheme(FP8, activations=True),
}
_QTYPES: dict[str, QType] = {"int8": "int8", "fp8": FP8, FP8: FP8}
_PRODUCTS = {"dot", "dot_general", "einsum", "ragged_dot"}
_SYMMETRIC = re.compile(r"absmax|(absmax|rms),(?=.*[1-9])(\d+\.?\d*|\.\d+)")


class _QwixRule(msgspec.Struct, forbid_unknown_fields=True):
    """The fields of `qwix.QuantizationRule`, which the controller cannot import."""

    module_path: str = ".*"
    op_names: list[str] = []
    weight_qtype: str | None = None
    act_qtype: str | None = None
    tile_size: Annotated[int, msgspec.Meta(gt=0, multiple_of=16)] | None = None
    act_static_scale: bool | None = None
    weight_calibration_method: str = "absmax"
    act_calibration_method: str | None = None
    act_batch_axes: list[int] = []  # Qwix ignores it too, without static scales.


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys: a forgotten dash would merge two rules, and keep the second."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:
                raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value} in one rule")
        return super().construct_mapping(node, deep)


def _names_file(value: str) -> bool:
    return value not in PRESETS and not value.lstrip().startswith(("[", "{"))


def inline(value: str) -> str:
    """The same choice in a form that needs no file."""
    return msgspec.json.encode(_listed(value)).decode() if _names_file(value) else value


def quantized(config: ModelConfig, value: str) -> ModelConfig:
    """`config` with the rules that --quantization gives, all checked against the model."""
    if value in PRESETS:
        preset, rules = value, [Rule(f"(?!{HEAD_MODULE}$).*", PRESETS[value])]
    else:
        preset, rules = "", [_rule(n, raw) for n, raw in enumerate(_listed(value), 1)]
    chosen = replace(config.quantization, preset=preset, rules=tuple(rules))
    config = replace(config, quantization=chosen)
    paths = [
        module_path(part.module)
        for parameter in stage_parameters(config, range(config.num_layers))
        if parameter.layer is not None and parameter.is_matrix
        for part in parameter.parts
        if not part.is_router
    ]
    examples, free = f"{paths[0]}, {paths[-1]} or {HEAD_MODULE}", {*paths, HEAD_MODULE}
    for number, rule in enumerate(rules, 1):
        matched = {path for path in (*paths, HEAD_MODULE) if re.fullmatch(rule.module_path, path)}
        where = f"--quantization, rule {number}: {rule.module_path!r} matches"
        if not matched:
            raise LayoutError(
                f"{where} no module that can be quantized. It must match a whole path, such as "
                f"{examples}."
            )
        if not matched & free:
            raise LayoutError(f"{where} only what earlier rules have taken; the first match counts")
        free -= matched
    return config


def _listed(value: str) -> list[Any]:
    try:
        text = Path(os.path.expanduser(value)).read_bytes() if _names_file(value) else value
        found = yaml.load(text, _Loader)
    except OSError as error:
        raise LayoutError(
            f"--quantization {value} is none of {', '.join(PRESETS)}, and cannot be read as a file "
            f"of rules: {error.strerror}"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise LayoutError(f"--quantization {value} is not valid YAML: {error}") from None
    for key in ("qwix", "rules"):  # As tpu-inference wraps them.
        if isinstance(found, dict) and key in found:
            found = found[key]
    if not (isinstance(found, list) and found):
        raise LayoutError(f"--quantization {value} must hold a list of Qwix rules")
    return found


def _rule(number: int, raw: Any) -> Rule:
    def refusal(cause: str) -> LayoutError:
        return LayoutError(f"--quantization, rule {number}: {cause}")

    try:
        rule = msgspec.convert(raw, _QwixRule)
        re.compile(rule.module_path)
    except msgspec.ValidationError as error:
        raise refusal(str(error)) from None
    except re.error as error:
        raise refusal(f"module_path is not a regular expression: {error}") from None
    for name, qtype in (("weight_qtype", rule.weight_qtype), ("act_qtype", rule.act_qtype)):
        if qtype is not None and qtype not in _QTYPES:
            raise refusal(f"{name} {qtype!r} is not supported; give int8 or {FP8}")
    weights, activations = (_QTYPES.get(name or "") for name in (rule.weight_qtype, rule.act_qtype))
    if activations not in (None, weights):
        raise refusal("act_qtype must be the same as weight_qtype, or be left out")
    if rule.act_static_scale or rule.act_calibration_method not in (None, "absmax"):
        raise refusal(
            "activations are scaled by each token's absmax; leave out act_static_scale and "
            "act_calibration_method"
        )
    if not _SYMMETRIC.fullmatch(calibration := rule.weight_calibration_method):
        raise refusal(
            f"weight_calibration_method {calibration!r} is not supported; give absmax, "
            "absmax,FACTOR or rms,FACTOR"
        )
    if rule.op_names and not _PRODUCTS & set(rule.op_names):
        raise refusal(
            f"op_names {rule.op_names} has no matrix product, and only those are quantized"
        )
    scheme = weights and Scheme(weights, activations is not None, rule.tile_size, calibration)
    return Rule(rule.module_path, scheme)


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

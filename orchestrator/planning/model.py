"""Reads what a plan needs from a checkpoint: its configs and tensor headers, but no weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from orchestrator.config.settings import Settings
from orchestrator.planning.identity import describe_config
from orchestrator.planning.vllm_models import INSTALL, ask_vllm, has_vllm
from workers.checkpoint.headers import StoredTensor
from workers.checkpoint.index import SHARD_INDEX, SINGLE_FILE, list_tensors, read_json
from workers.checkpoint.sources import Source
from workers.errors import CheckpointError
from workers.loading.runai import RunaiStreamer
from workers.messages.startup import Checkpoint, WeightsFactory
from workers.specs.architectures import text_config, translate_config
from workers.specs.config import ModelConfig
from workers.specs.hub_config import UnknownArchitecture
from workers.specs.matching import match_checkpoint, without_headers
from workers.specs.naming import is_weight
from workers.specs.prequantized import read_stored_fp8, said_to_be_fp8
from workers.specs.quantization import Quantization
from workers.specs.rules import quantized
from workers.specs.sharding import DType
from workers.specs.tables import NgramSpec

_GENERATION_CONFIG = "generation_config.json"


class GenerationDefaults(msgspec.Struct, frozen=True):
    """What the model's authors chose, for requests that do not say."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 1.0
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] = 0.0
    max_new_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None

    @property
    def eos_ids(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []


@dataclass(frozen=True)
class Model:
    source: Source
    config: ModelConfig
    checkpoint: Checkpoint | None  # None if there are no files to go by.
    natural_dtype: DType
    defaults: GenerationDefaults
    factory: WeightsFactory | None = None
    draft: "Model | None" = None
    hub_config: Mapping[str, Any] | None = None  # What config.json holds.

    def dtype(self, settings: Settings) -> DType:
        return self.natural_dtype if settings.dtype == "auto" else settings.dtype

    @property
    def eos_ids(self) -> list[int]:
        return [token for token in self.defaults.eos_ids if 0 <= token < self.config.vocab_size]

    @property
    def config_digest(self) -> str:
        """A hash of what decides the tokens, apart from the weights and the tokenizer.

        A stream resumes only where it is the same, also on a later version. So a new field may
        count only for the checkpoints whose tokens it changes.
        """
        defaults = msgspec.structs.asdict(self.defaults)
        del defaults["max_new_tokens"]  # It ends a stream, and changes none of its tokens.
        for penalty in ("presence_penalty", "frequency_penalty"):
            if not defaults[penalty]:
                del defaults[penalty]
        described = msgspec.json.encode(
            (describe_config(self.config, self.hub_config or {}), defaults)
        )
        return hashlib.sha256(described).hexdigest()[:32]


def inspect_checkpoint(
    source: Source, settings: Settings, factory: WeightsFactory | None = None
) -> Model:
    """The model in a checkpoint. Raises for every fault that shows without reading the weights.

    With a factory, the model needs no weights' files. If it has them, their headers give the plan.
    """
    raw = read_json(source, "config.json")
    config = _own_config(raw, settings)
    is_streamed = factory or settings.load_format == "runai_streamer"
    if config and config.blocks(NgramSpec) and is_streamed:
        raise CheckpointError(
            f"{config.architecture} has tables that are read from its files while it serves, so "
            "its weights cannot come from an iterator or the Run:ai streamer"
        )
    text = text_config(raw) if config else raw
    has_files = bool({SINGLE_FILE, SHARD_INDEX} & source.files())
    if settings.random_weights or (factory is not None and not has_files):
        config = without_headers(config or _vllm_config(raw, None, settings), said_to_be_fp8(raw))
        checkpoint, wide = None, (text.get("dtype") or text.get("torch_dtype")) == "float32"
    else:
        listed = list_tensors(source)
        config, stored = match_checkpoint(config or _vllm_config(raw, listed, settings), listed)
        checkpoint = Checkpoint(source, stored)
        wide = all(tensor.dtype == "F32" for tensor in stored.values() if tensor.dtype != "I64")
        if settings.load_format == "runai_streamer":
            factory = RunaiStreamer(source.name, listed)
    if settings.quantization is not None:
        config = quantized(config, settings.quantization)
    dtype: DType = "float32" if wide else "bfloat16"
    defaults = _read_defaults(source, text)
    return Model(source, config, checkpoint, dtype, defaults, factory, hub_config=raw)


def _own_config(raw: dict[str, Any], settings: Settings) -> ModelConfig | None:
    """The config for our own decoder, or None if the model is to be vLLM's."""
    cause = "--model-impl vllm needs"
    if settings.model_impl != "vllm":
        try:
            return translate_config(raw)
        except UnknownArchitecture as error:
            if settings.model_impl == "flax":
                raise
            cause = f"{error}. Others that vLLM knows need"
    if not has_vllm():
        raise CheckpointError(f"{cause} the [vllm] extra: {INSTALL}")
    return None


def _vllm_config(
    raw: dict[str, Any], listed: Mapping[str, StoredTensor] | None, settings: Settings
) -> ModelConfig:
    quantization = Quantization(stored=read_stored_fp8(raw))
    shapes = None if listed is None else {n: t.shape for n, t in listed.items() if is_weight(n)}
    return replace(ask_vllm(raw, shapes, settings.startup_timeout), quantization=quantization)


def _read_defaults(source: Source, config: Mapping[str, Any]) -> GenerationDefaults:
    given = read_json(source, _GENERATION_CONFIG) if _GENERATION_CONFIG in source.files() else {}
    merged = {"eos_token_id": config.get("eos_token_id")}
    merged |= {key: value for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(merged, GenerationDefaults, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source.name}/{_GENERATION_CONFIG}: {error}") from error

"""Inspects all that the settings name: the model, and its draft model or EAGLE-3 head."""

from dataclasses import replace

from orchestrator.config.settings import Settings
from orchestrator.config.speculative_config import SpeculativeConfig
from orchestrator.planning.model import GenerationDefaults, Model, inspect_checkpoint
from workers.checkpoint.index import list_tensors, open_source, read_json
from workers.checkpoint.remote.opening import public_name
from workers.errors import CheckpointError, LayoutError
from workers.messages.startup import Checkpoint, WeightsFactory
from workers.specs.eagle import is_eagle, translate_eagle
from workers.specs.matching import match_checkpoint
from workers.specs.rules import quantized

# Models of one family pad their vocabularies to different sizes.
_VOCABULARY_SLACK = 0.01


def inspect_model(
    name: str, settings: Settings | None = None, factory: WeightsFactory | None = None
) -> Model:
    settings = settings or Settings()
    target = inspect_checkpoint(open_source(name, revision=settings.revision), settings, factory)
    config = settings.speculation
    if config is None or config.draft_name is None or target.config.is_recurrent:
        return target
    try:
        draft = _inspect_draft(config.draft_name, config, target, settings)
    except (CheckpointError, LayoutError) as error:
        raise CheckpointError(f"the draft {public_name(config.draft_name)}: {error}") from error
    if (eagle := draft.config.eagle) is None:
        return replace(target, draft=draft)
    tapped = replace(target.config, taps=eagle.taps, lends_embedding=not eagle.has_embedding)
    return replace(target, config=tapped, draft=draft)


def _inspect_draft(
    name: str, config: SpeculativeConfig, target: Model, settings: Settings
) -> Model:
    source = open_source(name)
    raw = read_json(source, "config.json")
    if config.method == "eagle3" or (config.method is None and is_eagle(raw)):
        listed = {} if settings.random_weights else list_tensors(source)
        own, checkpoint = translate_eagle(raw, listed, target.config), None
        if not settings.random_weights:
            own, stored = match_checkpoint(own, listed)
            checkpoint = Checkpoint(source, stored)
        own = quantized(own, config.quantization) if config.quantization else own
        return Model(source, own, checkpoint, target.natural_dtype, GenerationDefaults())

    if is_eagle(raw):
        raise CheckpointError('it is an EAGLE-3 head, so give "method": "eagle3"')
    draft = inspect_checkpoint(
        source, replace(settings, quantization=config.quantization, model_impl="auto")
    )
    if draft.config.is_recurrent:
        raise CheckpointError("it has recurrent layers, which cannot take draft tokens back")
    ours, theirs = draft.config.vocab_size, target.config.vocab_size
    if abs(ours - theirs) > _VOCABULARY_SLACK * theirs:
        raise CheckpointError(
            f"it has {ours} tokens and the model has {theirs}; the two must share a tokenizer"
        )
    return draft

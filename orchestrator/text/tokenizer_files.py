"""Loads a checkpoint's tokenizer and chat templates from its files.

The ids are those of tokenizer.json, with the tokens that tokenizer_config.json adds. transformers
is shown only clean copies of the files that count, so what it builds depends neither on how they
were saved nor on what else is in the folder or installed.
"""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.text.tokenizer_equivalence import are_equivalent
from workers.checkpoint.headers import refuse_lfs_pointer
from workers.checkpoint.index import read_json
from workers.checkpoint.sources import TEMPLATES, Source, read_local_start
from workers.errors import CheckpointError

logger = logging.getLogger(__name__)

_TOKENIZER = "tokenizer.json"
_TEKKEN = "tekken.json"
_SETTINGS = "tokenizer_config.json"
# The forms that a vocabulary comes in, the best first.
_VOCABULARIES = ({_TOKENIZER}, {_TEKKEN}, {"tokenizer.model", "vocab.json"})
_OLD_SETTINGS = {"added_tokens.json", "special_tokens_map.json"}
# What transformers picks a tokenizer's class by, in config.json.
_MODEL_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")

_TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
# The first tekken.json files do not list their special tokens, which are these.
_TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def load_pretrained(source: Source, hub_config: Mapping[str, Any] | None = None) -> Any:
    """transformers' tokenizer; None if the checkpoint comes without one.

    `hub_config` is what config.json holds, if the caller has read it already.
    """
    files = source.files()
    vocabulary = next((files & form for form in _VOCABULARIES if files & form), None)
    if vocabulary is None:
        return None
    if "vocab.json" in vocabulary:
        vocabulary |= files & {"merges.txt"}
    if hub_config is None:
        hub_config = read_json(source, "config.json") if "config.json" in files else {}
    settings = read_json(source, _SETTINGS) if _SETTINGS in files else {}
    settings.pop("fast_tokenizer_files", None)  # Files for particular versions of transformers.
    hints = {key: hub_config[key] for key in _MODEL_KEYS if key in hub_config}
    if _TEKKEN in vocabulary:
        settings = _TEKKEN_SETTINGS | settings
        hints = {}  # It is Mistral's own description, and needs none of transformers' repairs.

    try:
        with tempfile.TemporaryDirectory(prefix="sliceway-tokenizer-") as name:
            folder = Path(name)
            for file in sorted(vocabulary | (files & _OLD_SETTINGS)):
                _copy(source, file, folder / file)
            (folder / _SETTINGS).write_text(json.dumps(settings))
            if hints:
                (folder / "config.json").write_text(json.dumps(hints))
            pretrained = _build(folder)
    except Exception as error:  # The libraries raise bare Exceptions too.
        cause = "it needs remote code, which is never run" if "remote_code" in str(error) else error
        raise CheckpointError(f"cannot load the tokenizer of {source.name}: {cause}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise CheckpointError(f"cannot load the tokenizer of {source.name}: add a tokenizer.json")
    pretrained.chat_template = _chat_templates(source, pretrained.chat_template)
    if _TOKENIZER in vocabulary:
        _warn_of_disagreements(source, settings, pretrained)
    return pretrained


def _copy(source: Source, file: str, copy: Path) -> None:
    if file.endswith(".json"):
        content = read_json(source, file)
        if file == _TEKKEN and content.get("special_tokens") is None:
            tokens = enumerate(_TEKKEN_SPECIAL_TOKENS)
            content["special_tokens"] = [{"rank": n, "token_str": text} for n, text in tokens]
        copy.write_text(json.dumps(content))
    elif file.endswith(".txt"):
        copy.write_text(_read_text(source, file), encoding="utf-8")
    else:
        shutil.copyfile(_fetch(source, file), copy)


def _build(folder: Path) -> Any:
    # Slow to import, so it overlaps with starting Ray.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if (folder / _TEKKEN).exists():  # AutoTokenizer would hand it to mistral-common, if installed.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    rebuilt = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if type(rebuilt) is PreTrainedTokenizerFast or not (folder / _TOKENIZER).exists():
        return rebuilt

    # A model's own class takes the vocabulary from tokenizer.json, and makes up the other steps.
    exact = PreTrainedTokenizerFast.from_pretrained(folder)
    backend = getattr(rebuilt, "backend_tokenizer", None)
    if backend is not None and are_equivalent(backend, exact.backend_tokenizer):
        # Its JSON is what earlier versions hashed for the identity by which a stream resumes.
        return rebuilt
    for role in rebuilt.SPECIAL_TOKENS_ATTRIBUTES:  # Where the files are silent, the class knows.
        token = getattr(rebuilt, role)
        is_known = token and exact.backend_tokenizer.token_to_id(token) is not None
        if is_known and getattr(exact, role) is None:
            setattr(exact, role, token)
    return exact


def _chat_templates(source: Source, inline: object) -> Any:
    """The one template, or several by name, or None. Files win over tokenizer_config.json."""
    files = source.files()
    templates: dict[str, Any] = {}
    if inline:
        templates = dict(inline) if isinstance(inline, dict) else {"default": inline}
    if "chat_template.jinja" in files:
        if (template := _read_text(source, "chat_template.jinja")).strip():
            templates = {"default": template}
        else:
            logger.warning("%s/chat_template.jinja is empty, so it is ignored", source.name)
    if not templates and "chat_template.json" in files:
        templates = {"default": read_json(source, "chat_template.json").get("chat_template")}
    for path in map(PurePosixPath, sorted(files)):
        if str(path.parent) == TEMPLATES and path.suffix == ".jinja":
            templates[path.stem] = _read_text(source, str(path))
    for name, template in templates.items():
        if not isinstance(template, str):
            raise CheckpointError(
                f"{source.name}: the chat_template in tokenizer_config.json or chat_template.json "
                f"must be text, not {template!r:.40}"
            )
        if ending := _blank_ending(template):
            logger.warning(
                "%s: the chat template %r ends every prompt with the blank space %.40r. If an "
                "editor left that after the last tag, remove it.",
                source.name,
                name,
                ending,
            )
    return templates["default"] if set(templates) == {"default"} else templates or None


def _blank_ending(template: str) -> str:
    """What Jinja writes of the blank space after a final block tag. It may be meant."""
    body = template.rstrip()
    if not body.endswith("%}") or body.endswith("-%}"):
        return ""
    # Jinja drops the line end after a block tag, and the template's last.
    return template[len(body) :].removeprefix("\n").removesuffix("\n")


def _warn_of_disagreements(source: Source, settings: Mapping[str, Any], pretrained: Any) -> None:
    """Says where tokenizer_config.json asks for something that tokenizer.json rules out."""
    backend = pretrained.backend_tokenizer
    if settings.get("add_bos_token") and pretrained.bos_token_id not in backend.encode("").ids:
        logger.warning(
            "%s: tokenizer_config.json has add_bos_token, but the post_processor of tokenizer.json "
            "adds none, and that decides. A text prompt that needs a BOS must begin with it.",
            source.name,
        )
    for listed, token in settings.get("added_tokens_decoder", {}).items():
        if (actual := backend.token_to_id(token["content"])) != int(listed):
            logger.warning(
                "%s: tokenizer_config.json gives %r the id %d, but with tokenizer.json it has %s. "
                "Make the two files agree.",
                source.name,
                token["content"],
                int(listed),
                actual,
            )
            break


def _fetch(source: Source, file: str) -> Path:
    path = source.fetch(file)
    refuse_lfs_pointer(read_local_start(path, 64)[0], f"{source.name}/{file}")
    return path


def _read_text(source: Source, file: str) -> str:
    try:
        return _fetch(source, file).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise CheckpointError(f"{source.name}/{file} is not UTF-8; save it as that") from error

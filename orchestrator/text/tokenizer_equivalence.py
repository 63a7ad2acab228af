"""Tells whether two tokenizers give the same ids and text, however their JSON is spelled."""

import json
from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def are_equivalent(first: Tokenizer, second: Tokenizer) -> bool:
    """True only if they agree on every text. A rare spelling of the same steps gives False."""
    return _essentials(first) == _essentials(second)


def _essentials(tokenizer: Tokenizer) -> dict[str, Any]:
    """Its JSON, without what affects only offsets or can never apply."""
    whole = json.loads(tokenizer.to_str())
    normalizers = _steps(whole["normalizer"])
    pre_tokenizers = _steps(whole["pre_tokenizer"])
    if normalizers == [_MARK_SPACES]:  # No space is left to split at.
        splits = [step for step in pre_tokenizers if step.get("pattern") == {"String": " "}]
        if splits == pre_tokenizers and not any(step["invert"] for step in splits):
            pre_tokenizers = []
    return {
        "added_tokens": whole["added_tokens"],
        "normalizers": normalizers,
        "pre_tokenizers": pre_tokenizers,
        "model": _model(whole["model"], pre_tokenizers),
        "post_processors": _post_processors(whole["post_processor"]),
        # The options of a ByteLevel decoder are not used.
        "decoders": [
            "ByteLevel" if step["type"] == "ByteLevel" else step
            for step in _steps(whole["decoder"])
        ],
    }


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of one stage in order, with sequences unpacked."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        (parts,) = (value for value in stage.values() if isinstance(value, list))
        return [step for part in parts for step in _steps(part)]
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]


def _model(model: dict[str, Any], pre_tokenizers: list[dict[str, Any]]) -> dict[str, Any]:
    if model["type"] != "BPE":
        return model
    given = {key: value for key, value in model.items() if value}  # "" and null mean the same.
    vocabulary = model["vocab"]
    if pre_tokenizers and pre_tokenizers[-1]["type"] == "ByteLevel":
        all_bytes = ByteLevel.alphabet()
    elif model["byte_fallback"]:
        all_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        return given
    # UTF-8 never holds these, and some vocabularies leave them out.
    unused = {name for byte in (0xC0, 0xC1, *range(0xF5, 0x100)) for name in _names_of(byte)}
    if all(piece in vocabulary or piece in unused for piece in all_bytes):  # Nothing is unknown.
        given.pop("unk_token", None)
        given.pop("fuse_unk", None)
    return given


def _names_of(byte: int) -> tuple[str, str]:
    """How a byte from 0xAE up is written in a byte-level vocabulary, and as a fallback."""
    return chr(byte), f"<0x{byte:02X}>"


def _post_processors(stage: dict[str, Any] | None) -> list[Any]:
    """Those that add tokens to a single text."""
    adding: list[Any] = []
    for step in _steps(stage):
        if step["type"] == "TemplateProcessing":
            added = [
                step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
                if "SpecialToken" in piece
                else "text"
                for piece in step["single"]
            ]
            if added != ["text"]:
                adding.append(added)
        elif step["type"] != "ByteLevel":
            adding.append(step)
    return adding

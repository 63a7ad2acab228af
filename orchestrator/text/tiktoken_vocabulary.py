"""Kimi's tokenizer, which is published as a tiktoken vocabulary and code that is never run."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

# tiktoken.model has only the merges. How text is cut into words before them is Kimi's own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_RESERVED = 256  # The ids after the vocabulary. tokenizer_config.json names some of them.


def convert_tiktoken(text: str, settings: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer for tiktoken.model and tokenizer_config.json. Raises `ValueError`."""
    from transformers.convert_slow_tokenizer import TikTokenConverter  # Slow to import.

    if "tokenization_kimi." not in str(settings.get("auto_map")):
        raise ValueError("of tiktoken vocabularies, only Kimi's is known; add a tokenizer.json")
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} of tiktoken.model is not base64 and a rank") from None
    named = {int(n): entry for n, entry in settings.get("added_tokens_decoder", {}).items()}
    reserved = range(len(ranks), len(ranks) + _RESERVED)
    if sorted(ranks.values()) != list(range(len(ranks))) or not {*named} <= {*reserved}:
        raise ValueError(
            f"tiktoken.model has {len(ranks)} tokens, whose ranks and the ids of "
            "tokenizer_config.json's added_tokens_decoder must follow each other. Is it cut off?"
        )

    converter: Any = TikTokenConverter(pattern="|".join(_WORDS))
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer: Tokenizer = converter.converted()
    entries = (named.get(n, {"content": f"<|reserved_token_{n}|>"}) for n in reserved)
    tokenizer.add_tokens(
        [
            AddedToken(e["content"], normalized=False, special=e.get("special", True))
            for e in entries
        ]
    )
    return tokenizer

"""Small tokenizers in the forms in which they are published."""

import base64
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEKKEN_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
TEKKEN_RANKS = {
    piece: rank
    for rank, piece in enumerate([*(bytes([n]) for n in range(256)), b"ab", b" ab", b"12"])
}
TEKKEN_SPECIALS = 24  # Their ids come before the ranks.


def byte_level(pre_tokenizer=None, specials=("<|endoftext|>",)):
    """Like GPT-2's. Its merges tell whether digits, or the letters of a word, were kept apart."""
    merges = [("a", "b"), ("1", "2"), ("Ġ", "ab")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return backend


def write_tokenizer(folder, backend, **settings):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_tekken(folder):
    """In Mistral's first form, which lists no special tokens."""
    config = {
        "pattern": TEKKEN_PATTERN,
        "num_vocab_tokens": len(TEKKEN_RANKS),
        "default_vocab_size": len(TEKKEN_RANKS) + TEKKEN_SPECIALS,
        "default_num_special_tokens": TEKKEN_SPECIALS,
        "version": "v3",
    }
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for piece, rank in TEKKEN_RANKS.items()
    ]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    return folder

"""Kimi's form of tokenizer, judged by tiktoken, with SmolLM2's merges as the vocabulary."""

import base64
import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tokenizer_files import load_pretrained
from workers.checkpoint.sources import Folder
from workers.errors import CheckpointError

PUBLISHED_PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZE = 6000
NAMED = {"[BOS]": SIZE, "[EOS]": SIZE + 1, "<|im_end|>": SIZE + 2, "<think>": SIZE + 22}
PIECES = [
    "the",
    " The",
    "HTTPServer",
    "'ll",
    "'S",
    "2026",
    "  ",
    "\r\n",
    "\n",
    "中文",
    "の",
    "é",
    "🦜",
]


@pytest.fixture(scope="module")
def ranks(smollm):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    merges = json.loads((smollm / "tokenizer.json").read_text())["model"]["merges"]
    merged = (bytes(byte_of[c] for c in "".join(pair).replace(" ", "")) for pair in merges)
    tokens = [*(bytes([byte]) for byte in range(256)), *dict.fromkeys(merged)]
    return {token: rank for rank, token in enumerate(tokens[:SIZE])}


def write(folder, ranks, change=lambda text: text, code="tokenization_kimi"):
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(change(lines).encode())
    (folder / f"{code}.py").write_text("raise SystemExit('this was run')")
    (folder / "config.json").write_text('{"model_type": "kimi_k2"}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    settings = {
        "added_tokens_decoder": {
            str(number): {"content": text, "special": text != "<think>", "normalized": False}
            for text, number in NAMED.items()
        },
        "additional_special_tokens": ["<|im_end|>"],
        "auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_pretrained(Folder(folder))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, ranks):
    return write(tmp_path_factory.mktemp("kimi"), ranks)


def test_ids_are_tiktokens(pretrained, ranks):
    ours = Tokenizer(pretrained)
    theirs = tiktoken.Encoding(
        "kimi", pat_str=PUBLISHED_PATTERN, mergeable_ranks=ranks, special_tokens=NAMED
    )

    @given(
        st.lists(
            st.sampled_from([*PIECES, *NAMED])
            | st.text(st.characters(max_codepoint=0x24F), max_size=4)
        )
    )
    def check(pieces):
        text = "".join(pieces)
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text

    check()
    assert (ours.size, pretrained.eos_token_id) == (SIZE + 256, SIZE + 1)
    assert ours.decode([SIZE + 22, SIZE + 2, SIZE + 9], skip_special_tokens=True) == "<think>"
    assert "<|im_end|>" in pretrained.chat_template


def test_a_bom_crlf_and_blank_lines_change_nothing(tmp_path, pretrained, ranks):
    saved = write(tmp_path, ranks, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n")
    assert Tokenizer(saved).digest == Tokenizer(pretrained).digest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda text: text[: text.index(" 5000\n") + 6]}, "has 5001 tokens.*cut off"),
        ({"change": str.upper}, "has .* tokens"),
        ({"change": lambda text: "token rank\n" + text}, "line 1 of tiktoken.model"),
        ({"code": "tokenization_other"}, "only Kimi's is known"),
    ],
)
def test_a_fault_is_named(tmp_path, ranks, options, message):
    with pytest.raises(CheckpointError, match=message):
        write(tmp_path, ranks, **options)


def test_a_tokenizer_json_beside_it_is_taken_whatever_the_code_is(tmp_path, pretrained, ranks):
    pretrained.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    found = write(tmp_path, ranks, code="tokenization_other")
    assert Tokenizer(found).digest == Tokenizer(pretrained).digest

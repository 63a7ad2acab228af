"""A long text is encoded in pieces. The judge is the `tokenizers` library, given the whole."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from orchestrator.text import tokenizer as module
from orchestrator.text.tokenizer import Tokenizer
from sliceway import SlicewayError

PARTS = [
    *("a", "ab", " a", "b b", "The word", "don't", "1234567", " ", "   ", "\n\n", "\r\n", ".", "-"),
    *("漢字。", "🦜", "e\u0301", "<s>", "</s>", "<|im_start|>", " " * 300, "ab" * 200, "7" * 301),
]
LLAMA3_SPLIT = (
    r"(?i:'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module", params=["smollm", "llama2_style", "llama3_style"])
def pair(request):
    name = "smollm" if request.param == "llama3_style" else request.param
    whole = tokenizers.Tokenizer.from_file(f"{request.getfixturevalue(name)}/tokenizer.json")
    if request.param == "llama3_style":
        split = pre_tokenizers.Split(tokenizers.Regex(LLAMA3_SPLIT), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        whole.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        whole.normalizer = normalizers.NFC()
        around = [("<|endoftext|>", 0), ("<|im_end|>", 2)]
        whole.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A <|im_end|>", special_tokens=around
        )
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=whole)), whole


@settings(max_examples=60)
@given(parts=st.lists(st.sampled_from(PARTS), min_size=40, max_size=120), special=st.booleans())
def test_pieces_give_the_ids_of_the_whole(pair, parts, special):
    ours, theirs = pair
    text = "".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "PIECE", 300)
        assert ours.encode(text, special) == theirs.encode(text, add_special_tokens=special).ids


def test_no_piece_of_prose_is_long(pair):
    ours, theirs = pair
    text = "a ab, b. " * 25_000
    pieces = list(ours.encode_in_pieces(text))
    assert len(pieces) == 3
    assert [token for piece in pieces for token in piece] == theirs.encode(text).ids


@pytest.mark.parametrize("pair", ["smollm"], indirect=True)
@pytest.mark.parametrize(
    ("unit", "context", "message"),
    [
        (" ", 8192, "it has over 8192 tokens"),
        ("a ", 8192, "it has over 8192 tokens"),
        ("-", 1 << 20, "over 524288 bytes, which is the limit, without the end of a word"),
    ],
)
def test_a_text_that_is_too_long_is_given_up_early(pair, unit, context, message):
    pieces, taken = pair[0].encode_in_pieces(unit * 15_000_000, max_tokens=context), []
    with pytest.raises(SlicewayError, match=f"the prompt is too long: .*{message}"):
        taken.extend(pieces)
    assert len(taken) <= 8

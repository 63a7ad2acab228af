"""Mistral's folders where mistral-common is installed, as it is with vLLM."""

from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tokenizer_files import load_pretrained
from tests.support.vocabularies import byte_level, write_tekken, write_tokenizer
from workers.checkpoint.sources import Folder

TEXT = "ab ab 12, é\n"


def test_tokenizer_json_is_used_beside_tekken_json(tmp_path):
    backend = byte_level()
    write_tokenizer(write_tekken(tmp_path), backend, tokenizer_class="LlamaTokenizer")
    assert Tokenizer(load_pretrained(Folder(tmp_path))).encode(TEXT) == backend.encode(TEXT).ids


def test_tekken_json_alone_gives_mistrals_ids(tmp_path):
    ours = Tokenizer(load_pretrained(Folder(write_tekken(tmp_path))))
    theirs = Tekkenizer.from_file(tmp_path / "tekken.json")
    assert ours.encode(TEXT) == theirs.encode(TEXT, bos=True, eos=False)
    for token in range(theirs.num_special_tokens):
        assert ours.decode([token]) == theirs.id_to_piece(token)
